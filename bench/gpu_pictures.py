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
from concurrent.futures import ThreadPoolExecutor
from functools import partial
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

from impasto.families.base import text_role
from impasto.models.qwen import TOKEN_TABLE
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.pipeline import Pipeline
from impasto.tensors.files.readers import open_file
from impasto.tensors.files.writing import kept_entry, write_safetensors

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


def with_whole_mask(encoder: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """transformers may read the padding back to the host as it makes this mask, which no graph can hold."""
    kept = options["attention_mask"].bool()
    return arguments, options | {"attention_mask": kept[:, None, None].repeat(1, 1, kept.shape[1], 1).tril()}


def compiled_pipeline(name: str) -> Any:
    pipeline = full.oracle_pipeline(name, torch.bfloat16, held=True)
    compile_blocks(name, pipeline.transformer)
    for layer in pipeline.text_encoder.layers:
        layer.forward = torch.compile(layer.forward, dynamic=False)
    pipeline.text_encoder.register_forward_pre_hook(with_whole_mask, with_kwargs=True)
    decoder = pipeline.vae.decoder.to(memory_format=torch.channels_last)
    decoder.forward = torch.compile(decoder.forward, fullgraph=True, dynamic=False)
    draw(pipeline, PROMPT)
    return pipeline


def draw(pipeline: Any, prompt: str) -> Image.Image:
    settings = {"width": full.SIDE, "height": full.SIDE, "generator": torch.Generator(full.DEVICE).manual_seed(7)}
    with sdpa_kernel(ATTENTION, set_priority=True):
        return pipeline(prompt=prompt, num_inference_steps=4, guidance_scale=1, **settings).images[0]


def capture(pipeline: Any) -> None:
    for network in (pipeline.text_encoder, pipeline.transformer, pipeline.vae.decoder):
        network.forward = graphed(network.forward)
    # cuDNN now times its convolutions. Its earlier choices are kept per thread, hence a new one.
    with torch.backends.cudnn.flags(enabled=True, benchmark=True), ThreadPoolExecutor(1) as thread:
        thread.submit(draw, pipeline, PROMPT).result()


def compare_prompts(pipeline: Any, generate: Callable[[str], object]) -> None:
    """No prompt comes twice, so no encoding is reused."""
    capture(pipeline)
    ways = {"diffusers": partial(draw, pipeline), "Impasto": generate}
    prompts = (f"{PROMPT}, number {number}" for number in count())
    rounds = [
        {who: burst_milliseconds(lambda way=way: way(next(prompts)), SECONDS) for who, way in ways.items()}
        for _ in range(ROUNDS)
    ]
    theirs, ours = (statistics.median(found[who] for found in rounds) for who in ways)
    ratios = [found["diffusers"] / found["Impasto"] for found in rounds]
    print(
        f"A new prompt: compiled diffusers {theirs:.0f} ms, Impasto {ours:.0f} ms: "
        f"{theirs / ours:.3f}x ({min(ratios):.2f}-{max(ratios):.2f})"
    )


def write_tensors(path: Path, tensors: Mapping[str, Any]) -> None:
    entries = [kept_entry(key, tensor.shape, [tensor], spared=True) for key, tensor in tensors.items()]
    write_safetensors(path, entries, {}, lambda entry: None)


def new_prompt(folder: Path) -> None:
    name, settings = "flux2-klein-4b", {"width": full.SIDE, "height": full.SIDE, "steps": 4, "seed": 7}
    checkpoint = full.checkpoint(name, folder)
    encoder = checkpoint.tensors[text_role(0)]  # a prompt's rows are read from a file, as in a real job
    write_tensors(folder / "table.safetensors", {TOKEN_TABLE: encoder[TOKEN_TABLE]})
    encoder.update(open_file(folder / "table.safetensors").tensors)
    setup = ModelOnDevice.open(Model.of(checkpoint), DeviceOptions(full.DEVICE))
    with Pipeline(setup, None) as pipe:
        pipe.generate(PROMPT, **settings)
        compare_prompts(compiled_pipeline(name), partial(pipe.generate, **settings))


def write_folder(name: str, folder: Path) -> None:
    """The seeded model in diffusers' layout. Its large networks are written a tensor at a time."""
    pipeline = full.oracle_pipeline(name, torch.bfloat16)
    pipeline.save_config(folder)
    for part in ("vae", "scheduler", "tokenizer"):
        getattr(pipeline, part).save_pretrained(folder / part)
    pipeline.transformer.save_config(folder / "transformer")
    pipeline.text_encoder.config.save_pretrained(folder / "text_encoder")
    files = {"transformer/diffusion_pytorch_model": full.empty_transformer(name)}
    files["text_encoder/model"] = full.empty_encoders(name)[0]
    for stem, module in files.items():
        write_tensors(folder / f"{stem}.safetensors", full.drawn_tensors(module))


def process_seconds(arguments: Sequence[object], caches: Path) -> float:
    """From starting the interpreter to its exit. Kernels that have been compiled are kept in `caches`."""
    own = {"IMPASTO_HOME": str(caches / "impasto"), "TRITON_CACHE_DIR": str(caches / "triton")}
    began = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], env=os.environ | own, check=True)
    return time.perf_counter() - began


def new_process(folder: Path) -> None:
    model, ours, theirs = folder / "Z-Image-Turbo", folder / "impasto.png", folder / "diffusers.png"
    write_folder("z-image", model)
    os.sync()  # or the disk's work would be timed too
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
    for case in sys.argv[1:] or ("prompt", "process"):
        with tempfile.TemporaryDirectory() as temporary:
            os.environ["IMPASTO_HOME"] = temporary
            {"prompt": new_prompt, "process": new_process}[case](Path(temporary))
