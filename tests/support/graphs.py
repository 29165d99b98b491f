"""Seeded random graphs, with the fan-outs and orders of ops that the real networks happen not to have."""

import random

from impasto.graph.builder import Builder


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
