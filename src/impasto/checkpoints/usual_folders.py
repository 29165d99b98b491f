"""The folders in which A1111, Forge and ComfyUI keep each kind of model."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

Kind = Literal[
    "checkpoint",
    "denoiser",
    "text encoder",
    "VAE",
    "TAESD",
    "LoRA",
    "embedding",
    "ControlNet",
    "IP-Adapter",
    "image encoder",
    "upscaler",
]

# The folders' names are in lower case. A1111's and Forge's come first, then ComfyUI's.
FOLDERS: dict[Kind, tuple[str, ...]] = {
    "checkpoint": ("stable-diffusion", "checkpoints", "diffusers"),
    "denoiser": ("diffusion_models", "unet"),
    "text encoder": ("text_encoder", "text_encoders", "clip"),
    "VAE": ("vae",),
    "TAESD": ("vae-taesd", "vae_approx"),
    "LoRA": ("lora", "lycoris", "loras"),
    "embedding": ("embeddings",),
    "ControlNet": ("controlnet",),
    "IP-Adapter": ("ipadapter",),
    "image encoder": ("clip_vision",),
    "upscaler": ("esrgan", "realesrgan", "upscale_models"),
}


def folders_under(root: Path, kind: Kind) -> tuple[Path, ...]:
    """The existing folders for one kind of model. `root` is the `models` folder of A1111 or ComfyUI."""
    found = []
    with suppress(OSError):
        if kind == "denoiser" and (root / "unet" / "config.json").is_file():
            return ()  # the root is one model in diffusers' layout
        found = [path for path in sorted(root.iterdir()) if path.name.lower() in FOLDERS[kind]]
        if kind == "embedding" and (root / "Stable-diffusion").is_dir():
            found.append(root.parent / "embeddings")  # A1111 keeps them beside its models folder
    return tuple(filter(os.path.isdir, found))


def root_above(checkpoint: Path) -> Path | None:
    """The `models` folder of the installation that holds this checkpoint or lone denoiser."""
    names = (*FOLDERS["checkpoint"], *FOLDERS["denoiser"])
    return next((each.parent for each in checkpoint.parents if each.name.lower() in names), None)


def diffusers_folder_around(denoiser: Path) -> Path | None:
    """The diffusers folder that holds this lone denoiser, at its top, as FLUX's repositories do, or one level down."""
    return next((each for each in denoiser.parents[:2] if (each / "model_index.json").is_file()), None)


def folders_beside(checkpoint: Path, kind: Kind) -> tuple[Path, ...]:
    """The folders for one kind of model in the installation that holds this checkpoint.

    LoRAs are also looked for in the checkpoint's own folder. Embeddings are not, since any word may call for one, and
    `embeddings` is a common name for folders of other things.
    """
    roots = [root_above(checkpoint), checkpoint.parent if kind == "LoRA" else None]
    return tuple(folder for root in roots if root for folder in folders_under(root, kind))
