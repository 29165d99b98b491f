"""The folders in which A1111 and ComfyUI keep each kind of model."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

Kind = Literal["checkpoint", "VAE", "LoRA", "embedding", "ControlNet", "upscaler"]

# The folders' names are in lower case. A1111's come first, then ComfyUI's.
FOLDERS: dict[Kind, tuple[str, ...]] = {
    "checkpoint": ("stable-diffusion", "checkpoints", "diffusers"),
    "VAE": ("vae",),
    "LoRA": ("lora", "lycoris", "loras"),
    "embedding": ("embeddings",),
    "ControlNet": ("controlnet",),
    "upscaler": ("esrgan", "realesrgan", "upscale_models"),
}


def folders_under(root: Path, kind: Kind) -> tuple[Path, ...]:
    """The existing folders for one kind of model. `root` is the `models` folder of A1111 or ComfyUI."""
    found = []
    with suppress(OSError):
        found = [path for path in sorted(root.iterdir()) if path.name.lower() in FOLDERS[kind]]
        if kind == "embedding" and (root / "Stable-diffusion").is_dir():
            found.append(root.parent / "embeddings")  # A1111 keeps them beside its models folder
    return tuple(filter(os.path.isdir, found))


def folders_beside(checkpoint: Path, kind: Kind) -> tuple[Path, ...]:
    """The folders for one kind of model in the installation that holds this checkpoint.

    LoRAs are also looked for in the checkpoint's own folder. Embeddings are not, since any word may call for one, and
    `embeddings` is a common name for folders of other things.
    """
    roots = [each.parent for each in checkpoint.parents if each.name.lower() in FOLDERS["checkpoint"]][:1]
    roots += [checkpoint.parent] if kind == "LoRA" else []
    return tuple(folder for root in roots for folder in folders_under(root, kind))
