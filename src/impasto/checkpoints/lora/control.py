"""The inputs that a control LoRA adds to a denoiser's first layer."""

from pathlib import Path

import numpy as np

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.detect import kind_of
from impasto.checkpoints.lora.file import open_lora
from impasto.checkpoints.lora.matching import match_lora
from impasto.errors import ModelError
from impasto.tensors.files.readers import open_file
from impasto.tensors.patches import PatchedTensor
from impasto.tensors.stored import ArrayTensor, Floats


def control_columns(path: Path, checkpoint: Checkpoint) -> Floats:
    """The second half of the widened matrix, at strength 1. `apply_loras` places the first half."""
    if path.is_file() and kind_of(open_file(path)).name in ("controlnet", "other control"):
        raise ModelError(
            f"{path.name} is a ControlNet or an adapter, which {checkpoint.architecture.title} does not take. "
            "Use its makers' Canny or Depth LoRA."
        )
    for match in match_lora(open_lora(path), checkpoint):
        if match.widens:
            zeros = ArrayTensor(np.zeros(match.change.shape, np.float32))
            return PatchedTensor(zeros, (match.change.at(1),)).read()[:, zeros.shape[1] // 2 :]
    raise ModelError(f"{path.name} is an ordinary LoRA, which takes no picture. Pass it with --lora.")
