"""What FP8 costs in accuracy: python bench/gpu_fp8.py"""

import os
import random
import statistics
import tempfile

import numpy as np
import torch
from gpu_models import checkpoint, diffusers_unet
from support.running import random_inputs, relative_error, run_graph

import impasto
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.graph.passes import optimise
from impasto.models.embeddings import timestep_embedding
from impasto.models.unet import unet
from impasto.pipeline.devices import open_backend

PICTURES = 32


def call_errors(name: str, cells: int) -> None:
    config, backend = ARCHITECTURES[name].unet, open_backend("cuda")
    graph = unet(config, 1, cells, cells, 77)
    inputs = random_inputs(graph) | {"time": timestep_embedding([500.0], config.levels[0].channels)}
    given = {key: torch.from_numpy(values).cuda() for key, values in inputs.items()}
    added = None
    if config.added_width:
        sizes = [1024.0, 1024, 0, 0, 1024, 1024]
        inputs["added"][0, 1280:] = timestep_embedding(sizes, config.size_width).ravel()
        added = {"text_embeds": given["added"][:, :1280], "time_ids": torch.tensor([sizes]).cuda()}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        want = diffusers_unet(name).float()(
            given["latent"].permute(0, 3, 1, 2), 500.0, given["context"], added_cond_kwargs=added
        )
    errors = []
    for precision in ("f16", "fp8"):
        fused = optimise(graph, lambda op, p=precision: backend.accepts(op, p), fp8=precision == "fp8")
        got = run_graph(backend, fused, checkpoint(name).tensors["unet"], inputs, precision, passes=False)["prediction"]
        errors.append(f"{precision} {relative_error(got, want.sample.permute(0, 2, 3, 1).cpu()):.1e}")
    print(f"{name} UNet against diffusers in float32: {', '.join(errors)}", *backend.take_notes(), flush=True)


def demo_psnr() -> None:
    draw, colours = random.Random(0), ["red", "orange", "yellow", "green", "blue", "purple", "white", "black"]
    prompts = ["a {} circle and a {} star on a {} background".format(*draw.sample(colours, 3)) for _ in range(PICTURES)]
    pictures = []
    for precision in ("f16", "fp8"):
        with impasto.Pipeline.load(device="cuda", precision=precision) as pipe:
            pictures.append([np.float64(pipe.generate(p, seed=seed).images[0]) for seed, p in enumerate(prompts)])
    ratios = [10 * np.log10(255**2 / np.mean((a - b) ** 2)) for a, b in zip(*pictures, strict=True)]
    print(f"demo model, fp8 against f16: median {statistics.median(ratios):.1f} dB, least {min(ratios):.1f} dB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["IMPASTO_HOME"] = home
        call_errors("sd15", 64)
        call_errors("sdxl", 128)
        demo_psnr()
