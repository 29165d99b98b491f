"""Seeded random graphs, with the fan-outs and orders of ops that the real networks happen not to have."""

import random
from dataclasses import replace

from impasto.graph.builder import Builder
from impasto.graph.graph import Graph
from impasto.graph.passes.hoist import hoist
from impasto.graph.values import Rate
from impasto.models.blocks import attention, res_block
from impasto.models.flux import FluxConfig, flux
from impasto.models.transformer import Rotary
from impasto.models.z_image import ZImageConfig, z_image


def random_graph(seed, steps=30):
    draw = random.Random(seed)
    g = Builder()
    values = [g.input("x", 2, 4, 4, 8), g.repeat(g.input("single", 1, 4, 4, 8))]
    time = g.input("time", 2, 8)

    def like(x, axes):
        return draw.choice([value for value in values if value.shape[:axes] == x.shape[:axes]])

    for step in range(steps):
        x, name, channels = draw.choice(values[-3:] * 4 + values), f"op{step}", draw.choice([8, 8, 16])
        match draw.randrange(12):
            case 0:
                y = g.conv(name, x, channels, stride=draw.choice([1, 2]) if x.shape[1] > 2 else 1)
            case 1 | 2:
                y = g.linear(name, x, channels, bias=draw.random() < 0.5)
            case 3:
                y = g.group_norm(name, x, 2, 1e-3)
            case 4:
                y = g.layer_norm(name, x, 1e-3)
            case 5 | 6:
                y = g.activate(x, draw.choice(["silu", "silu", "gelu", "geglu" if x.channels % 16 == 0 else "silu"]))
            case 7:
                y = g.add(*draw.sample([x, like(x, 4)], 2))
            case 8:
                y = g.add_image_bias(x, g.linear(name, g.silu(time), x.channels))
            case 9 if x.channels <= 16:
                y = g.concat(x, like(x, 3))
            case 10 if x.shape[1] <= 4:
                y = g.upsample(x, 2 * x.shape[1], 2 * x.shape[2])
            case _:
                y = g.attention(*(g.linear(f"{name}.{part}", x, channels) for part in "qkv"), heads=2)
        values.append(y)
    return g.graph(**{f"out{n}": value for n, value in enumerate([values[-1], *draw.sample(values[2:-1], 3)])})


def split_once(graph, varying):
    """The work that does not depend on the input of this name, and the rest."""
    inputs = set(graph.inputs)
    rated = graph.mapped(lambda v: replace(v, rate=Rate.JOB) if v in inputs and v.name != varying else v)
    routines = hoist(rated)
    return routines.get(Rate.JOB, Graph((), {})), routines[Rate.STEP]


def transformer_block(images=2, text=5, picture=11, heads=4, size=16):
    """Every builder method that transformers brought, wired as FLUX's and Qwen's blocks wire them."""
    g, width = Builder(), heads * size
    x, prompt = g.input("x", images, picture, width), g.input("prompt", images, text, width)
    time, rotations = g.silu(g.input("time", images, 8)), g.table("rotations", 1, text + picture, size)
    shift, scale, gate = g.split(g.linear("modulation", time, 3 * width), width, width, width)
    both = g.join_tokens(prompt, g.modulate(g.normalise(x), scale, shift))
    q, k, v = (g.linear(name, both, n) for name, n in (("q", width), ("k", width // 2), ("v", width // 2)))
    q = g.rope(g.rms_norm("q_norm", q, heads=heads), rotations)
    k = g.rope(g.rms_norm("k_norm", k, heads=heads // 2), rotations)
    mixed = g.attention(q, k, v, heads, scale=0.2, bias=g.table("bias", images, 1, 1, text + picture))
    x = g.add_gated(x, g.linear("out", g.slice_tokens(mixed, text, picture), width), gate)
    h = g.modulate(g.rms_norm("norm", x), g.linear("scale", time, width))
    h = g.gated(g.linear("w1", h, 2 * width), "silu", g.linear("w3", h, 2 * width))
    first, second = g.split(g.activate(g.linear("wide", h, 2 * width), "gelu_tanh"), width, width)
    x = g.add_gated(x, g.normalise(g.linear("w2", first, width), rms=True), g.activate(gate, "tanh"))
    return g.graph(x=x, second=second)


def normed_chain(images, height, width, channels, groups):
    """Products that feed both kinds of norm, with every epilogue and a folded upsampler between them."""
    g = Builder()
    x, time = g.input("x", images, height, width, channels), g.input("time", images, channels)
    h = g.add_image_bias(g.conv("first", x, channels), time)
    h = g.add(x, g.conv("second", g.silu(g.group_norm("norm1", h, groups, 1e-5)), channels))
    t = g.linear("in", h, channels)
    t = g.add(t, g.linear("plain", g.linear("normed", g.layer_norm("norm2", t), channels), channels))
    gated = g.activate(g.linear("gate", g.layer_norm("norm3", t), 2 * channels), "geglu")
    both = g.concat(g.add(h, g.linear("out", gated, channels)), g.linear("side", x, 2 * channels))
    h = g.add(
        g.linear("shortcut", both, channels), g.conv("third", g.group_norm("norm4", both, groups, 1e-5), channels)
    )
    h = g.conv("larger", g.upsample(h, 2 * height, 2 * width), channels)
    return g.graph(out=g.conv("smaller", g.group_norm("norm5", h, groups, 1e-5), channels, stride=2))


def small_transformers(images=1, size=16, heads=2, tokens=11, text=5):
    """FLUX.1, FLUX.2 and Z-Image with a few blocks."""
    width, rotary = heads * size, Rotary((size,), 100.0)
    first = FluxConfig(width, 2 * width, 1, 2, 8, 8, 16, 8, 8, rotary=rotary)
    second = replace(first, pooled_width=0, embeds_guidance=False, second_design=True)
    return {
        "flux1": flux(first, images, tokens, text),
        "flux2": flux(second, images, tokens, text),
        "z-image": z_image(ZImageConfig(width, 2 * width, 1, 1, 8, 16, 8, rotary), images, tokens, text),
    }


def picture_network(seed, steps=7):
    """One picture of any size through the blocks of VAEs and upscalers, in any order, with skips between them."""
    draw, g = random.Random(seed), Builder()
    values = [g.conv("first", g.input("x", 1, draw.randint(9, 26), draw.randint(2, 7), 3), 8)]
    for step in range(steps):
        x, name, channels = values[-1], f"op{step}", draw.choice([4, 8, 16])
        height, width = x.shape[1:3]
        earlier = draw.choice([value for value in values if value.shape[:3] == x.shape[:3]])
        match draw.randrange(8):
            case 0 | 1 if height < 30:
                larger = g.upsample(x, 2 * height - (draw.random() < 0.2), 2 * width)
                y = res_block(g / name, g.conv(name, larger, 16), None, 8, 2, 1e-3) if step % 2 else larger
            case 2 if min(height, width) > 3:
                y = g.conv(name, x, channels, stride=2, pad=draw.randint(0, 1))
            case 3:
                y = g.rectify(g.conv(name, g.concat(earlier, x), channels), 0.2)
            case 4 if earlier.shape == x.shape:
                y = g.add_scaled(earlier, x, 0.5)
            case 5 if height * width < 200:
                normed = g.group_norm(name, x, 2, 1e-3)
                y = g.add(x, attention(g / name, normed, normed, heads=1))
            case _:
                y = res_block(g / name, x, None, channels, 2, 1e-3)
        values.append(y)
    return g.graph(out=g.conv("last", values[-1], 3))
