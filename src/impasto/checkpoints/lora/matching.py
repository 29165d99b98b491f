"""Finds the tensors of a checkpoint that each change in a LoRA is for, and refuses another model's LoRA."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.lora.file import Layer, Lora
from impasto.checkpoints.lora.forms import LayerChange
from impasto.checkpoints.lora.keys import UNET
from impasto.errors import ModelError
from impasto.families.base import DENOISER, VAE
from impasto.families.common.lora_names import LEAST_SHARE, LoraLayer
from impasto.families.registry import lora_origin


class Match(NamedTuple):
    layer: Layer
    change: LayerChange
    role: str
    stack: dict[str, int]  # the tensors whose rows the change holds, each with its first row there
    names: tuple[str, ...]  # those of them that it is applied to
    widens: bool  # whether it has further columns, for a control picture


def match_lora(lora: Lora, checkpoint: Checkpoint) -> list[Match]:
    """Each change that has tensors to go to. Where a file holds a layer under two names, only one counts."""
    matches: list[Match] = []
    taken: dict[tuple[str, str], str] = {}
    known = list(_known_layers(lora, checkpoint))
    for layer, role, modules in known:
        tensors = checkpoint.tensors[role]
        for change in layer.changes:
            stack, rows = {}, 0
            for name in (name for module in modules if (name := f"{module}.{change.parameter}") in tensors):
                stack[name], rows = rows, rows + tensors[name].shape[0]
            if not (names := tuple(x for x in stack if taken.setdefault((role, x), layer.module) == layer.module)):
                continue
            columns, architecture = math.prod(tensors[names[0]].shape[1:]), checkpoint.architecture
            can_widen = (role, names[0]) == (DENOISER, architecture.control_input) and change.magnitude is None
            widens = can_widen and change.shape == (rows, 2 * columns)
            if not widens and change.shape not in ((rows, columns), (rows, architecture.lora_columns(names[0]))):
                misfit = "{!a} is {}x{} where the model's is {}x{}".format(
                    layer.module[:100], *change.shape, rows, columns
                )
                raise _refusal(lora, checkpoint, misfit)
            matches.append(Match(layer, change, role, stack, names, widens))
    if not matches:
        raise _refusal(lora, checkpoint, f"none of its layers is in the model, such as {lora.layers[0].module[:100]!a}")
    # Families share text encoders and the sizes of some blocks, so a part of another's LoRA may fit.
    found, listed = (Counter(x.network for x in each) for each in ((layer for layer, _, _ in known), lora.layers))
    is_partial = found[UNET] < LEAST_SHARE * listed[UNET] if listed[UNET] else found != listed
    if is_partial and (refusal := _other_family(lora, checkpoint)):
        raise refusal
    return matches


def unmatched_notes(lora: Lora, matches: list[Match]) -> list[str]:
    used = {tensor for match in matches for tensor in (*match.layer.numbers, *match.change.tensors)}
    used.update(tensor for tensors in lora.embeddings.values() for tensor in tensors.values())
    if not (unmatched := [key for key, tensor in lora.file.tensors.items() if tensor not in used]):
        return []
    return [
        f"{lora.file.path.name}: {len(unmatched):,} of {len(lora.file.tensors):,} keys match nothing in the model "
        f"and are not used, such as {unmatched[0][:100]!a}."
    ]


def _known_layers(lora: Lora, checkpoint: Checkpoint) -> Iterator[tuple[Layer, str, tuple[str, ...]]]:
    """The layers that the model has, each with its network's role and its modules there. Preferred names come first."""
    for role, folder in checkpoint.architecture.folder_names.items():
        network = UNET if role == DENOISER else folder
        # T5 is the first, second or third encoder, by family. No other network has its layers' names.
        layers = [layer for layer in lora.layers if layer.network == network or layer.name.startswith("encoder_block_")]
        if role == VAE or not layers:
            continue
        modules = checkpoint.architecture.lora_modules(role, tuple(checkpoint.tensors[role]))
        ranks = {name: rank for rank, name in enumerate(modules)}
        for layer in sorted((layer for layer in layers if layer.name in ranks), key=lambda layer: ranks[layer.name]):
            yield layer, role, modules[layer.name]


def _refusal(lora: Lora, checkpoint: Checkpoint, reason: str) -> ModelError:
    return _other_family(lora, checkpoint) or ModelError(
        f"{lora.file.path.name} is a LoRA for another architecture than {checkpoint.name}'s: {reason}. "
        "Use it with the model that it was made for."
    )


def _other_family(lora: Lora, checkpoint: Checkpoint) -> ModelError | None:
    model = checkpoint.architecture.lora_title
    layers = [LoraLayer(layer.network, layer.name, layer.changes[0].shape) for layer in lora.layers]
    if (made_for := lora_origin(layers)) in (None, model):
        return None
    way_out = (
        f"is {model}. Use a LoRA for {model}" if model else "has another architecture. Use a LoRA that was made for it"
    )
    return ModelError(f"{lora.file.path.name} is a LoRA for {made_for}, and {checkpoint.name} {way_out}.")
