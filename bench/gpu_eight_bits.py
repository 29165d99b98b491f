"""What FP8 and int8 cost in accuracy: python bench/gpu_eight_bits.py [MODEL...]

Errors are those of one full-size call against diffusers in float32. Beside each stands that of the same layers rounded
in plain torch, with a scale for each token and output channel, and all else in float32.
"""

import os
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import numpy as np
import torch
from gpu_models import checkpoint, diffusers_unet
from support import full_size_transformers as full
from support.eight_bits import torch_rounded
from support.running import random_inputs, relative_error, run_graph

import impasto
from impasto.families.common.layer_map import stacked_in
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.graph.ops import Op
from impasto.graph.passes import optimise
from impasto.graph.passes.eight_bits import EightBits
from impasto.graph.values import BYTE_TYPES
from impasto.models.embeddings import timestep_embedding
from impasto.models.unet import unet
from impasto.pipeline.devices import open_backend
from impasto.runtime.planner import Planner
from impasto.tensors.stored import ArrayTensor

PICTURES = 32
UNETS = {"sd15": 64, "sdxl": 128}  # and their latents' sides
TRANSFORMERS = ("flux2-klein-4b", "z-image", "flux1")


def rounded_names(ops: Collection[Op]) -> set[str]:
    return {name for op in ops if getattr(op, "byte_type", None) for name in op.weight.names}


def in_plain_torch(module: torch.nn.Module, is_rounded: Callable[[str], bool], kind: str, call: Callable) -> np.ndarray:
    layers = [each for name, each in module.named_modules() if isinstance(each, torch.nn.Linear) and is_rounded(name)]
    for layer in layers:
        layer.forward = partial(lambda own, x: torch_rounded(x, own.weight, own.bias, kind), layer)
    result = call()
    for layer in layers:
        del layer.forward
    return result


def unet_errors(name: str) -> None:
    config, backend, module = ARCHITECTURES[name].unet, open_backend("cuda"), diffusers_unet(name).float()
    graph, tensors = unet(config, 1, UNETS[name], UNETS[name], 77), dict(checkpoint(name).tensors["unet"])
    inputs = random_inputs(graph) | {"time": timestep_embedding([500.0], config.levels[0].channels)}
    given = {key: torch.from_numpy(values).cuda() for key, values in inputs.items()}
    added = None
    if config.added_width:
        sizes = [1024.0, 1024, 0, 0, 1024, 1024]
        inputs["added"][0, 1280:] = timestep_embedding(sizes, config.size_width).ravel()
        added = {"text_embeds": given["added"][:, :1280], "time_ids": torch.tensor([sizes]).cuda()}

    def by_diffusers() -> np.ndarray:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            result = module(given["latent"].permute(0, 3, 1, 2), 500.0, given["context"], added_cond_kwargs=added)
        return result.sample.permute(0, 2, 3, 1).cpu().numpy()

    for label in ("as seeded", "every 97th row of each feed-forward's first matrix x40"):
        want, errors = by_diffusers(), []
        for kind in BYTE_TYPES:
            fused = optimise(graph, lambda op: backend.accepts(op, "f16"), eight_bits=EightBits(kind))
            got = run_graph(backend, fused, tensors, inputs, "f16", passes=False)["prediction"]
            layers = {key.removesuffix(".weight") for key in rounded_names(fused.ops)}
            plain = in_plain_torch(module, layers.__contains__, kind, by_diffusers)
            errors.append(f"{kind} {relative_error(got, want):.2e} (plain torch {relative_error(plain, want):.2e})")
        print(f"{name}, {label}: {', '.join(errors)}", *backend.take_notes(), flush=True)
        for key, matrix in module.named_parameters():
            if key.endswith("ff.net.0.proj.weight"):
                matrix[::97] = (40 * matrix[::97]).half()
                tensors[key] = ArrayTensor(matrix.half().cpu().numpy())


def transformer_errors(name: str) -> None:
    call, backend, tensors = full.transformer_call(name), open_backend("cuda"), full.transformer_tensors(name)
    module = full.filled(full.empty_transformer(name), torch.float32)
    layers, shapes = call.architecture.diffusers_layers, call.architecture.shapes()
    want, errors = call.by_diffusers(module), []
    for kind in BYTE_TYPES:
        names = rounded_names(Planner(backend).plan(call.stage("bf16", eight_bits=EightBits(kind))).ops)
        got = call.by_impasto(backend, tensors, "bf16", eight_bits=EightBits(kind))

        def is_rounded(layer: str, names: set[str] = names) -> bool:
            return not names.isdisjoint(stacked_in(layers, layer, "weight", shapes))

        plain = in_plain_torch(module, is_rounded, kind, partial(call.by_diffusers, module))
        errors.append(f"{kind} {relative_error(got, want):.2e} (plain torch {relative_error(plain, want):.2e})")
    print(f"{name}: {', '.join(errors)}", *backend.take_notes(), flush=True)


def demo_psnr() -> None:
    draw, colours = random.Random(0), ["red", "orange", "yellow", "green", "blue", "purple", "white", "black"]
    prompts = ["a {} circle and a {} star on a {} background".format(*draw.sample(colours, 3)) for _ in range(PICTURES)]

    def pictures(precision: str) -> list[np.ndarray]:
        with impasto.Pipeline.load(device="cuda", precision=precision) as pipe:
            return [np.float64(pipe.generate(prompt, seed=seed).images[0]) for seed, prompt in enumerate(prompts)]

    want = pictures("f16")
    for kind in BYTE_TYPES:
        ratios = [10 * np.log10(255**2 / np.mean((a - b) ** 2)) for a, b in zip(pictures(kind), want, strict=True)]
        print(f"demo model, {kind} against f16: median {statistics.median(ratios):.1f} dB, least {min(ratios):.1f} dB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["IMPASTO_HOME"] = home
        for model in sys.argv[1:] or (*UNETS, *TRANSFORMERS, "demo"):
            demo_psnr() if model == "demo" else (unet_errors if model in UNETS else transformer_errors)(model)
