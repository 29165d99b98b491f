"""Puts LoRAs on a checkpoint. No weight is read: the result says what to add to which, and a back end does it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.lora.file import open_lora
from impasto.checkpoints.lora.matching import Match, match_lora, unmatched_notes
from impasto.errors import RequestError
from impasto.families.base import DENOISER
from impasto.tensors.patches import ColumnSquares, Excerpt, FirstColumns, Patch, PatchedTensor
from impasto.tensors.stored import Tensors

Patches = dict[str, list[Patch]]  # each tensor's, in order


@dataclass(frozen=True)
class LoraUse:
    path: Path
    text: float = 1.0  # the strength in the text encoders
    unet: float = 1.0
    blocks: str | None = None  # the weights by block as they are written, which the family reads
    has_picture: bool = False  # whether a conditioner runs the inputs that a control LoRA adds


def apply_loras(checkpoint: Checkpoint, uses: Sequence[LoraUse]) -> tuple[Checkpoint, list[str]]:
    """The checkpoint with the LoRAs on it, and notes. What none of them changes stays the very object that it was."""
    if not uses:
        return checkpoint, []
    patches: dict[str, Patches] = {role: {} for role in checkpoint.tensors}
    notes: list[str] = []
    history: tuple[Hashable, ...] = ()
    for use in uses:
        lora, weight = open_lora(use.path), block_weigher(checkpoint, use)
        matches, history = match_lora(lora, checkpoint), (*history, lora, use)
        if not use.has_picture and any(match.widens for match in matches):
            raise RequestError(
                f"{use.path.name} is a control LoRA, which needs a picture. "
                "Pass both with --control LORA IMAGE, and not as a LoRA."
            )
        for match in matches:
            tensors, own = checkpoint.tensors[match.role], patches[match.role]
            squares = _column_squares(match, tensors, own, history)
            for name in match.names:
                if strength := (use.unet if match.role == DENOISER else use.text) * weight(match.role, name):
                    first = match.stack[name] if len(match.stack) > 1 or match.widens else None
                    patch = match.change.at(strength, first, squares)
                    if match.change.shape[1] == checkpoint.architecture.lora_columns(name):
                        patch = FirstColumns(patch, match.change.shape[1])
                    own.setdefault(name, []).append(patch)
        notes += unmatched_notes(lora, matches)
    patched = {role: _patched(tensors, patches[role]) for role, tensors in checkpoint.tensors.items()}
    return replace(checkpoint, tensors={**checkpoint.tensors, **patched}), list(dict.fromkeys(notes))


def block_weigher(checkpoint: Checkpoint, use: LoraUse) -> Callable[[str, str], float]:
    """What the LoRA's strength is multiplied by, given a network's role and a tensor's name."""
    if use.blocks is None:
        return lambda role, name: 1.0
    return checkpoint.architecture.lora_block_weigher(use.blocks, tuple(checkpoint.tensors[DENOISER]))


def _column_squares(match: Match, tensors: Tensors, patches: Patches, history: Hashable) -> ColumnSquares | None:
    """A DoRA with a length for each input measures it down all the layers of a stack, as they are patched so far."""
    if not (match.change.per_input and len(match.stack) > 1 and (direction := match.change.addition)):
        return None
    parts = tuple(
        PatchedTensor(tensors[name], (*patches.get(name, ()), Excerpt(direction, first)))
        for name, first in match.stack.items()
    )
    return ColumnSquares(parts, (history, *(part.base for part in parts)))


def _patched(tensors: Tensors, patches: Mapping[str, list[Patch]]) -> Tensors:
    if not patches:
        return tensors
    return {**tensors, **{name: PatchedTensor(tensors[name], tuple(own)) for name, own in patches.items()}}
