"""What a user waits for, beside diffusers, at 1024x1024 in bfloat16: python bench/gpu_pictures.py [prompt] [process]

prompt: a new prompt to pixels, with FLUX.2 klein 4B in 4 steps. All of diffusers' networks are compiled and graphed.
process: a new process's first Z-Image Turbo picture as a PNG file, from a folder of 20 GB that is in the page cache.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import numpy as np
import torch
from gpu_timing import burst_milliseconds
from gpu_transformer_peers import ATTENTION, compile_blocks
from PIL import Image
from support import full_size_transformers as full
from torch.nn.attention import sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.pipeline import Pipeline

PROMPT = "a red fox reading a map by the light of a lantern, in a snowy wood"
ROUNDS, SECONDS = 3, 1.0
BY_DIFFUSERS = """
import sys, torch
from diffusers import ZImagePipeline
folder, prompt, output, device, side = sys.argv[1:]
pipeline = ZImagePipeline.from_pretrained(folder, dtype=torch.bfloat16, device_map=device)
pipeline.set_progress_bar_config(disable=True)
sizes, generator = {"width": int(side), "height": int(side)}, torch.Generator().manual_seed(7)
pipeline(prompt, num_inference_steps=8, guidance_scale=0, generator=generator, **sizes).images[0].save(output)
"""


def graphed(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The function as a CUDA graph, which its first call captures. Later calls copy their tensors in."""
    graph, kept = torch.cuda.CUDAGraph(), dict[str, Any]()

    def call(*arguments: Any, **options: Any) -> Any:
        if not kept:
            given = kept["given"] = tree_map_only(torch.Tensor, torch.clone, (arguments, options))
            for _ in range(2):
                forward(*given[0], **given[1])
            with torch.cuda.graph(graph):
                kept["result"] = forward(*given[0], **given[1])
        for target, source in zip(tree_leaves(kept["given"]), tree_leaves((arguments, options)), strict=True):
            if isinstance(target, torch.Tensor):
                target.copy_(source)
        graph.replay()
        return kept["result"]

    return call


def compiled_pipeline(name: str) -> Callable[[str], Image.Image]:
    pipeline = full.oracle_pipeline(name, torch.bfloat16, held=True)
    compile_blocks(name, pipeline.transformer)
    for layer in pipeline.text_encoder.layers:
        layer.forward = torch.compile(layer.forward, dynamic=False)
    decoder = pipeline.vae.decoder.to(memory_format=torch.channels_last)
    decoder.forward = torch.compile(decoder.forward, fullgraph=True, dynamic=False)
    for network in (pipeline.text_encoder, pipeline.transformer, decoder):
        network.forward = graphed(network.forward)

    def draw(prompt: str) -> Image.Image:
        settings = {"width": full.SIDE, "height": full.SIDE, "generator": torch.Generator(full.DEVICE).manual_seed(7)}
        with sdpa_kernel(ATTENTION, set_priority=True):
            return pipeline(prompt=prompt, num_inference_steps=4, guidance_scale=1, **settings).images[0]

    return draw


def interleaved(ways: Mapping[str, Callable[[str], object]]) -> None:
    """No prompt comes twice, so no encoding is reused."""
    prompts = (f"{PROMPT}, number {number}" for number in count())
    rounds = [
        {who: burst_milliseconds(lambda draw=draw: draw(next(prompts)), SECONDS) for who, draw in ways.items()}
        for _ in range(ROUNDS)
    ]
    theirs, ours = (statistics.median(found[who] for found in rounds) for who in ways)
    ratios = [found["diffusers"] / found["Impasto"] for found in rounds]
    print(
        f"A new prompt: compiled diffusers {theirs:.0f} ms, Impasto {ours:.0f} ms: "
        f"{theirs / ours:.3f}x ({min(ratios):.2f}-{max(ratios):.2f})"
    )


def new_prompt(folder: Path) -> None:
    name, settings = "flux2-klein-4b", {"width": full.SIDE, "height": full.SIDE, "steps": 4, "seed": 7}
    setup = ModelOnDevice.open(Model.of(full.checkpoint(name, folder)), DeviceOptions(full.DEVICE))
    with Pipeline(setup, None) as pipe:
        ways = {"diffusers": compiled_pipeline(name), "Impasto": lambda prompt: pipe.generate(prompt, **settings)}
        for draw in ways.values():
            draw(PROMPT)
        interleaved(ways)


def process_seconds(arguments: Sequence[object], caches: Path) -> float:
    """From starting the interpreter to its exit. Kernels that have been compiled are kept in `caches`."""
    own = {"IMPASTO_HOME": str(caches / "impasto"), "TRITON_CACHE_DIR": str(caches / "triton")}
    began = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], env=os.environ | own, check=True)
    return time.perf_counter() - began


def new_process(folder: Path) -> None:
    model, ours, theirs = folder / "Z-Image-Turbo", folder / "impasto.png", folder / "diffusers.png"
    full.oracle_pipeline("z-image", torch.bfloat16, held=True).save_pretrained(model)
    torch.cuda.empty_cache()
    flags = ["--device", full.DEVICE, "--seed", 7, "--rng", "cpu", "-W", full.SIDE, "-H", full.SIDE]
    command = ["-m", "impasto", "generate", PROMPT, "-m", model, "-o", ours, *flags]
    cold, warm = (process_seconds(command, folder) for _ in range(2))
    peer = process_seconds(["-c", BY_DIFFUSERS, model, PROMPT, theirs, full.DEVICE, full.SIDE], folder)
    apart = np.abs(np.asarray(Image.open(ours), float) - Image.open(theirs)).mean()
    print(
        f"A new process: uncompiled diffusers {peer:.1f} s; Impasto {warm:.1f} s ({warm / peer:.2f} of it), or "
        f"{cold:.1f} s ({cold / peer:.2f}) with empty kernel caches; the pictures differ by {apart:.1f} of 255"
    )


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    for case in sys.argv[1:] or ("prompt", "process"):
        with tempfile.TemporaryDirectory() as temporary:
            os.environ["IMPASTO_HOME"] = temporary
            {"prompt": new_prompt, "process": new_process}[case](Path(temporary))
