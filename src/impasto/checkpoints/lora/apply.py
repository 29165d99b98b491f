"""Puts LoRAs on a checkpoint. No weight is read: the result says what to add to which, and a back end does it."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.lora.file import Layer, Lora, open_lora
from impasto.checkpoints.lora.forms import LayerChange
from impasto.checkpoints.lora.keys import UNET
from impasto.errors import ModelError
from impasto.families.base import DENOISER, VAE
from impasto.families.registry import FAMILIES
from impasto.tensors.patches import FirstColumns, Patch, PatchedTensor
from impasto.tensors.stored import Tensors

_FOREIGN = {
    "Flux": r"double_blocks|single_(transformer_)?blocks",
    "SD 3": r"joint_blocks",
    "a diffusion transformer": r"^(lora_)?transformer_|^blocks_|^transformer_blocks_",
}

Patches = dict[str, dict[str, list[Patch]]]  # network -> tensor -> its patches, in order


@dataclass(frozen=True)
class LoraUse:
    path: Path
    text: float = 1.0  # the strength in the text encoders
    unet: float = 1.0
    blocks: str | None = None  # the weights by block as they are written, which the family reads


def apply_loras(checkpoint: Checkpoint, uses: Sequence[LoraUse]) -> tuple[Checkpoint, list[str]]:
    """The checkpoint with the LoRAs on it, and notes. What none of them changes stays the very object that it was."""
    if not uses:
        return checkpoint, []
    architecture = checkpoint.architecture
    roles = {network: role for role, network in architecture.folder_names.items() if role != VAE}
    networks = {network: checkpoint.tensors[role] for network, role in roles.items()}
    modules = {network: architecture.lora_modules(roles[network], tuple(own)) for network, own in networks.items()}

    patches: Patches = {network: {} for network in networks}
    notes = []
    for use in uses:
        lora = open_lora(use.path)
        matches = _matches(lora, checkpoint, networks, modules)
        weight = block_weigher(checkpoint, use)
        for layer, change, name in matches:
            if strength := (use.unet if layer.network == UNET else use.text) * weight(roles[layer.network], name):
                patch = change.at(strength)
                if change.shape[1] == architecture.lora_columns(name):
                    patch = FirstColumns(patch, change.shape[1])
                patches[layer.network].setdefault(name, []).append(patch)
        notes += _unmatched_notes(lora, matches)
    patched = {roles[network]: _patched(tensors, patches[network]) for network, tensors in networks.items()}
    return replace(checkpoint, tensors={**checkpoint.tensors, **patched}), list(dict.fromkeys(notes))


def block_weigher(checkpoint: Checkpoint, use: LoraUse) -> Callable[[str, str], float]:
    """What the LoRA's strength is multiplied by, given a network's role and a tensor's name."""
    if use.blocks is None:
        return lambda role, name: 1.0
    return checkpoint.architecture.lora_block_weigher(use.blocks, tuple(checkpoint.tensors[DENOISER]))


def _matches(
    lora: Lora, checkpoint: Checkpoint, networks: Mapping[str, Tensors], modules: Mapping[str, Mapping[str, str]]
) -> list[tuple[Layer, LayerChange, str]]:
    """Each change that has a tensor to go to, with that tensor's name."""
    matches = []
    for layer, module in _placed(lora, checkpoint, modules):
        tensors = networks[layer.network]
        for change in layer.changes:
            if (tensor := tensors.get(name := f"{module}.{change.parameter}")) is None:
                continue
            shape = (tensor.shape[0], math.prod(tensor.shape[1:]))
            if change.shape not in (shape, (shape[0], checkpoint.architecture.lora_columns(name))):
                misfit = "{} is {}x{} where the model's is {}x{}".format(
                    ascii(layer.module[:100]), *change.shape, *shape
                )
                raise _refusal(lora, checkpoint, misfit)
            matches.append((layer, change, name))
    if not matches:
        raise _refusal(lora, checkpoint, f"none of its layers is in the model, such as {lora.layers[0].module[:100]!a}")
    return matches


def _placed(lora: Lora, checkpoint: Checkpoint, modules: Mapping[str, Mapping[str, str]]) -> list[tuple[Layer, str]]:
    """The layers that the model has, each with its module there."""
    placed: dict[tuple[str, str], Layer] = {}
    for layer in lora.layers:
        module = modules.get(layer.network, {}).get(layer.name)
        # Some files hold a layer under two names. As in diffusers, its own counts.
        if module and ((layer.network, module) not in placed or layer.name == module.replace(".", "_")):
            placed[layer.network, module] = layer
    # Families share text encoders, so a part of another's LoRA may fit.
    is_text_only = len(placed) < len(lora.layers) and all(network != UNET for network, _ in placed)
    if is_text_only and (refusal := _other_family(lora, checkpoint)):
        raise refusal
    return [(layer, module) for (_, module), layer in placed.items()]


def _patched(tensors: Tensors, patches: Mapping[str, list[Patch]]) -> Tensors:
    if not patches:
        return tensors
    return {**tensors, **{name: PatchedTensor(tensors[name], tuple(own)) for name, own in patches.items()}}


def _unmatched_notes(lora: Lora, matches: list[tuple[Layer, LayerChange, str]]) -> list[str]:
    used = {
        tensor
        for layer, change, _ in matches
        for tensor in (*layer.numbers, *change.addition.factors.values(), change.magnitude)
    }
    used.update(tensor for tensors in lora.embeddings.values() for tensor in tensors.values())
    if not (unmatched := [key for key, tensor in lora.file.tensors.items() if tensor not in used]):
        return []
    return [
        f"{lora.file.path.name}: {len(unmatched):,} of {len(lora.file.tensors):,} keys match nothing in the model "
        f"and are not used, such as {unmatched[0][:100]!a}."
    ]


def _refusal(lora: Lora, checkpoint: Checkpoint, reason: str) -> ModelError:
    return _other_family(lora, checkpoint) or ModelError(
        f"{lora.file.path.name} is a LoRA for another architecture than {checkpoint.name}'s: {reason}. "
        "Use it with the model that it was made for."
    )


def _other_family(lora: Lora, checkpoint: Checkpoint) -> ModelError | None:
    model = checkpoint.architecture.lora_title
    if (made_for := _made_for(lora)) in (None, model):
        return None
    way_out = (
        f"is {model}. Use a LoRA for {model}" if model else "has another architecture. Use a LoRA that was made for it"
    )
    return ModelError(f"{lora.file.path.name} is a LoRA for {made_for}, and {checkpoint.name} {way_out}.")


def _made_for(lora: Lora) -> str | None:
    for layer in lora.layers:
        for family, pattern in _FOREIGN.items():
            if re.search(pattern, layer.name):
                return family
    layers = [(layer.network, layer.name, layer.changes[0].shape) for layer in lora.layers]
    return next(filter(None, (family.lora_origin(layers) for family in FAMILIES)), None)
