"""The speed and the error of 8-bit attention: python bench/gpu_attention.py [speed] [MODEL...]

Speed is that of the op by itself, with its rounding, beside Impasto's 16-bit kernel and cuDNN's. Errors are of one
full-size call against diffusers in float32: in float16, whose own error is small enough to let attention's show, and
with FP8 products. Beside them stands diffusers in float32 with the same attention rounded in plain torch.
"""

import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import torch
from gpu_timing import burst_milliseconds
from support import full_size_transformers as full
from support.eight_bits import torch_rounded_attention
from support.running import relative_error
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from impasto.backends.cuda import dispatch
from impasto.backends.cuda.card import Card, find_card
from impasto.backends.cuda.launching import capture
from impasto.backends.cuda.sample_sites import sample_sites
from impasto.graph.ops import Attention
from impasto.graph.passes.eight_bit_attention import HEAD_SIZE, LEAST_TOKENS
from impasto.graph.passes.eight_bits import EightBits
from impasto.graph.values import Value
from impasto.pipeline.devices import open_backend

SHAPES = ((4608, 24), (4160, 30), (16896, 24))  # tokens and heads: FLUX and Z-Image at 1024, and FLUX at 2048
TRANSFORMERS = ("flux2-klein-4b", "z-image", "flux1")
ROUNDS, REPEATS = 3, 10


def contenders(tokens: int, heads: int, card: Card) -> dict[str, list[Callable[[], object]]]:
    width, found = heads * HEAD_SIZE, {}
    q, k, v = map(Value("qkv", (1, tokens, 3 * width)).view, range(0, 3 * width, width), [width] * 3)
    exact = Attention(out=Value("out", q.shape), q=q, k=k, v=v, heads=heads)
    for label, op in (("8 bits", replace(exact, eight_bit=True)), ("bfloat16", exact)):
        kernel = dispatch.candidates(op, "bf16", card)[0]
        (site,) = sample_sites(op, "bf16", card, kernel.scratch_bytes, 1)
        found[label] = list(kernel.launches(site))
    operands = [site[name].unflatten(2, (heads, -1)).transpose(1, 2) for name in "qkv"]
    return found | {"cuDNN": [lambda: scaled_dot_product_attention(*operands)]}


def speed() -> None:
    card = find_card(0)
    for tokens, heads in SHAPES:
        with torch.cuda.stream(torch.cuda.Stream()), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            launches = contenders(tokens, heads, card)
            for launch in (launch for own in launches.values() for launch in own):
                launch()
            graphs = {label: capture(own * REPEATS) for label, own in launches.items()}
            rounds = [[burst_milliseconds(graph.replay) / REPEATS for graph in graphs.values()] for _ in range(ROUNDS)]
        medians = dict(zip(graphs, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        times = (f"{label} {ms:.3f} ms ({medians['cuDNN'] / ms:.2f}x)" for label, ms in medians.items())
        print(f"{tokens} tokens in {heads} heads: {', '.join(times)}", flush=True)


def plain_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: object) -> torch.Tensor:
    if key.shape[2] < LEAST_TOKENS:
        return scaled_dot_product_attention(query, key, value, **options)
    heads = zip(query.unbind(1), key.unbind(1), value.unbind(1), strict=True)
    return torch.stack([torch_rounded_attention(*head) for head in heads], 1)


def errors(name: str) -> None:
    call, backend, tensors = full.transformer_call(name), open_backend("cuda"), full.transformer_tensors(name)
    module = full.filled(full.empty_transformer(name), torch.float32)
    want = call.by_diffusers(module)
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", plain_attention):
        found = {"plain torch": call.by_diffusers(module)}
    for label, precision, eight_bits in (
        ("float16", "f16", None),
        ("with 8-bit attention", "f16", EightBits(attention=True)),
        ("FP8", "bf16", EightBits("fp8")),
        ("with both", "bf16", EightBits("fp8", attention=True)),
    ):
        found[label] = call.by_impasto(backend, tensors, precision, eight_bits=eight_bits)
    listed = (f"{label} {relative_error(got, want):.2e}" for label, got in found.items())
    print(f"{name}: {', '.join(listed)}", *backend.take_notes(), flush=True)


if __name__ == "__main__":
    for word in sys.argv[1:] or ("speed", *TRANSFORMERS):
        speed() if word == "speed" else errors(word)
