"""The seeded weights that the CPU benchmarks run on, in each program's format. They are made once and kept."""

import multiprocessing
import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
CACHE = ROOT / "build" / "bench"
IMPASTO = [sys.executable, "-m", "impasto"]
SPAWN = multiprocessing.get_context("spawn")
KLEIN, CUT_KLEIN = "flux2-klein-4b", "flux2-klein-4b-cut"
KLEIN_TEXT_TOKENS = 512

sys.path.append(str(ROOT / "tests"))  # the tests' seeded models
os.environ["CI"] = "true"  # OpenVINO's converter sends no telemetry from CI


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *arguments).result()


def checkpoint(cache: Path, model: str, *, device: str = "cpu") -> Path:
    """The path of a full-size seeded checkpoint: a float16 single file, which each `device` draws anew, or klein's."""
    if model in (KLEIN, CUT_KLEIN):
        return klein_files(cache, model)[0]
    folder = cache if device == "cpu" else cache / device
    return _kept(folder / f"{model}.safetensors", _write_checkpoint, model, device)


def klein_files(cache: Path, model: str = KLEIN) -> list[Path]:
    """Seeded klein 4B, its text encoder and its VAE, as they are published, in a folder like ComfyUI's.

    CUT_KLEIN has one double and four single blocks at full width, and a text encoder with narrow feed-forwards.
    """
    layouts = {"diffusion_models/flux-2-klein-4b": KLEIN, "text_encoders/qwen_3_4b": "qwen3-4b"}
    return [
        _kept(cache / model / f"{place}.safetensors", _write_published, layout, model == CUT_KLEIN)
        for place, layout in (layouts | {"vae/flux2-vae": "vae-flux2"}).items()
    ]


def openvino_model(cache: Path, model: str, network: str, *, compressed: bool) -> Path:
    """A network's file in OpenVINO's format. `compressed` stores the weights in float16, in which they are exact."""
    name = f"{model}-{network}-{'f16' if compressed else 'f32'}.xml"
    return _kept(cache / name, _write_openvino, cache, model, network, compressed)


def torch_network(model: str, network: str) -> Any:
    """diffusers' UNet or VAE decoder with the checkpoint's weights in float32, as a function of `network_inputs`."""
    import torch
    from support.oracles import seeded_network

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = seeded_network(model, network, full=True)

        def forward(self, *inputs: torch.Tensor) -> Any:
            if network == "vae":
                return self.inner.decode(*inputs, return_dict=False)[0]
            added = dict(zip(("text_embeds", "time_ids"), inputs[3:], strict=False))
            return self.inner(*inputs[:3], added_cond_kwargs=added, return_dict=False)[0]

    return Positional().eval()


def torch_klein(path: Path) -> Any:
    """diffusers' klein with this file's weights in float32, as a function of `network_inputs`."""
    import torch
    from support.transformers import klein_from_file

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = klein_from_file(path).float()

        def forward(self, *inputs: torch.Tensor) -> Any:
            names = "hidden_states", "encoder_hidden_states", "timestep", "img_ids", "txt_ids"
            return self.inner(**dict(zip(names, inputs, strict=True)), return_dict=False)[0]

    return Positional().eval()


def network_inputs(model: str, network: str, size: int) -> list[Any]:
    """A network's inputs: both rows of a guided step, the one row of klein's, or one latent to decode."""
    import numpy as np

    def normal(*shape: int) -> Any:
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    if model in (KLEIN, CUT_KLEIN):
        tokens, text = (size // 16) ** 2, KLEIN_TEXT_TOKENS
        positions = normal(1, tokens, 4), normal(1, text, 4)
        return [normal(1, tokens, 128), normal(1, text, 7680), np.full(1, 0.5, np.float32), *positions]
    if network == "vae":
        return [normal(1, 4, size // 8, size // 8)]
    shared = [normal(2, 4, size // 8, size // 8), np.full(2, 500, np.float32)]
    if model == "sdxl":
        return [*shared, normal(2, 77, 2048), normal(2, 1280), np.full((2, 6), size, np.float32)]
    return [*shared, normal(2, 77, 768)]


def _kept(path: Path, write: Callable[..., None], *arguments: Any) -> Path:
    if not path.exists():
        print(f"Writing {path}", file=sys.stderr)
        unfinished = path.with_suffix(".partial")
        unfinished.mkdir(parents=True, exist_ok=True)
        in_own_process(write, unfinished / path.name, *arguments)
        for file in sorted(unfinished.iterdir(), key=lambda file: file.name == path.name):
            file.replace(path.with_name(file.name))
        unfinished.rmdir()
    return path


def _write_checkpoint(path: Path, model: str, device: str) -> None:
    from support.checkpoints import seeded_file

    _write_schedule(seeded_file(model, path.parent, device=device))


def _write_published(path: Path, name: str, cut: bool) -> None:
    from support.checkpoints import read_layout
    from support.layouts import seeded_layout

    layout = read_layout(name)
    if cut:
        layout = {
            key: (stored, tuple(256 if ".mlp." in key and side == max(shape) else side for side in shape))
            for key, (stored, shape) in layout.items()
            if not re.match(r"double_blocks\.[1-9]|single_blocks\.([4-9]|\d\d)", key)
        }
    seeded_layout(path, layout)


def _write_schedule(path: Path) -> None:
    """Writes a real noise schedule over the seeded file's zeros, with which stable-diffusion.cpp would run on NaN."""
    import numpy as np

    from impasto.tensors.files.safetensors import SafetensorsFile

    if tensor := SafetensorsFile(path).tensors.get("alphas_cumprod"):
        betas = np.linspace(0.00085**0.5, 0.012**0.5, tensor.size) ** 2
        with path.open("r+b") as stream:
            stream.seek(tensor.offset)
            stream.write(np.cumprod(1 - betas).astype(tensor.dtype).tobytes())


def _write_openvino(path: Path, cache: Path, model: str, network: str, compressed: bool) -> None:
    import openvino
    import torch

    example = tuple(map(torch.from_numpy, network_inputs(model, network, 64)))
    module = torch_klein(checkpoint(cache, model)) if model == CUT_KLEIN else torch_network(model, network)
    with torch.no_grad():
        traced = torch.jit.trace(module, example, check_trace=False)  # the check would run it twice more
    converted = openvino.convert_model(traced, example_input=example)
    openvino.save_model(converted, path, compress_to_fp16=compressed)
