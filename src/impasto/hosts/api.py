"""`impasto.accelerate` and `impasto.restore`, which import torch and diffusers only when they are called."""

from typing import TypeVar

from impasto.errors import ModelError

PipeT = TypeVar("PipeT")


def accelerate(pipe: PipeT, precision: str = "auto") -> PipeT:
    """Let Impasto run the UNet and the VAE of a diffusers pipeline for SD 1, SD 2 or SDXL. Returns the same pipeline.

    It follows the pipeline's device. `precision` is f32, f16, bf16, fp8 or int8; "auto" is the UNet's own type.
    """
    _require_unet(pipe)
    from impasto.hosts.diffusers_pipeline import take_over

    take_over(pipe, precision)
    return pipe


def restore(pipe: PipeT) -> PipeT:
    """Undo `accelerate`: free Impasto's memory and put the weights back on their device. Returns the same pipeline."""
    _require_unet(pipe)
    from impasto.hosts.diffusers_pipeline import hand_back

    hand_back(pipe)
    return pipe


def _require_unet(pipe: object) -> None:
    if not hasattr(getattr(pipe, "unet", None), "to_json_string"):
        raise ModelError(f"A {type(pipe).__name__} has no diffusers UNet. Pass a pipeline for SD 1, SD 2 or SDXL.")
