"""Puts LoRAs on a checkpoint. No weight is read: the result says what to add to which, and a back end does it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.lora.file import Layer, Lora, open_lora
from impasto.checkpoints.lora.forms import LayerChange
from impasto.checkpoints.lora.keys import FIRST_ENCODER, SECOND_ENCODER, UNET, encoder_layers, unet_layers
from impasto.errors import ModelError
from impasto.tensors.patches import FirstColumns, Patch, PatchedTensor
from impasto.tensors.stored import Tensors

_PROMPT_WIDTHS = {768: "SD 1", 1024: "SD 2", 2048: "SDXL", 1280: "the SDXL refiner"}
_FOREIGN = {
    "Flux": r"double_blocks|single_(transformer_)?blocks",
    "SD 3": r"joint_blocks",
    "a diffusion transformer": r"^(lora_)?transformer_|^blocks_|^transformer_blocks_",
}
_LATENT_COLUMNS = 4 * 3 * 3  # of the first filter

Patches = dict[str, dict[str, list[Patch]]]  # network -> tensor -> its patches, in order


@dataclass(frozen=True)
class LoraUse:
    path: Path
    text: float = 1.0  # the strength in the text encoders
    unet: float = 1.0


def apply_loras(checkpoint: Checkpoint, uses: Sequence[LoraUse]) -> tuple[Checkpoint, list[str]]:
    """The checkpoint with the LoRAs on it, and notes. What none of them changes stays the very object that it was."""
    if not uses:
        return checkpoint, []
    places = (SECOND_ENCODER,) if checkpoint.architecture.is_refiner else (FIRST_ENCODER, SECOND_ENCODER)
    encoders = dict(zip(places, checkpoint.text_encoders, strict=False))
    networks = {UNET: checkpoint.unet, **encoders}
    modules = {network: encoder_layers(tuple(tensors)) for network, tensors in encoders.items()}
    modules[UNET] = unet_layers(checkpoint.architecture.unet, tuple(checkpoint.unet))

    patches: Patches = {network: {} for network in networks}
    notes = []
    for use in uses:
        lora = open_lora(use.path)
        matches = _matches(lora, checkpoint, networks, modules)
        for layer, change, name in matches:
            if strength := use.unet if layer.network == UNET else use.text:
                patch = change.at(strength)
                if _is_narrow_first_filter(name, change, networks[layer.network]):
                    patch = FirstColumns(patch, _LATENT_COLUMNS)
                patches[layer.network].setdefault(name, []).append(patch)
        notes += _unmatched_notes(lora, matches)
    unet, *patched = (_patched(tensors, patches[network]) for network, tensors in networks.items())
    return replace(checkpoint, unet=unet, text_encoders=tuple(patched)), list(dict.fromkeys(notes))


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
            if change.shape != shape and not _is_narrow_first_filter(name, change, tensors):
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


def _is_narrow_first_filter(name: str, change: LayerChange, tensors: Tensors) -> bool:
    """An ordinary model's LoRA suits the inpainting model that was made from it."""
    return (
        name == "conv_in.weight"
        and tensors[name].shape[1] > 4
        and change.shape == (tensors[name].shape[0], _LATENT_COLUMNS)
    )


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
    model = _PROMPT_WIDTHS.get(checkpoint.architecture.unet.context_width)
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
    widths = (layer.changes[0].shape[1] for layer in lora.layers if layer.name.endswith(("attn2_to_k", "attn2_to_v")))
    if (width := next(widths, 0)) in _PROMPT_WIDTHS:
        return _PROMPT_WIDTHS[width]
    return "SDXL" if any(layer.network == SECOND_ENCODER for layer in lora.layers) else None
