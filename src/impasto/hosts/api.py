"""`impasto.accelerate` and `impasto.restore`, which import torch and diffusers only when they are called."""

from typing import TypeVar

from impasto.errors import ModelError

PipeT = TypeVar("PipeT")


def accelerate(pipe: PipeT, precision: str = "auto", attention: str = "auto") -> PipeT:
    """Let Impasto run the UNet or transformer of a diffusers pipeline, and its VAE. Returns the same pipeline.

    It follows the pipeline's device. `precision` is f32, f16, bf16, fp8 or int8; "auto" is the denoiser's own type.
    `attention` may be "8bit", for a transformer on an NVIDIA card.
    """
    _require_denoiser(pipe)
    from impasto.hosts.diffusers_pipeline import take_over

    take_over(pipe, precision, attention)
    return pipe


def restore(pipe: PipeT) -> PipeT:
    """Undo `accelerate`: free Impasto's memory and put the weights back on their device. Returns the same pipeline."""
    _require_denoiser(pipe)
    from impasto.hosts.diffusers_pipeline import hand_back

    hand_back(pipe)
    return pipe


def _require_denoiser(pipe: object) -> None:
    if not any(hasattr(getattr(pipe, name, None), "to_json_string") for name in ("unet", "transformer")):
        raise ModelError(f"A {type(pipe).__name__} has no diffusers UNet or transformer. Pass a pipeline that has one.")
