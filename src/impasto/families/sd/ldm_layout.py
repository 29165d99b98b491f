"""A checkpoint's tensors as the original single files name and shape them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from impasto.families.base import DENOISER, VAE, text_role
from impasto.families.common.clip import VOCABULARY
from impasto.families.common.ldm_vae import ldm_shape, ldm_vae_entries
from impasto.families.common.lora_names import modules_of
from impasto.families.sd.ldm_names import ldm_unet_modules, openclip_name
from impasto.models.clip import CHUNK_LENGTH, POSITION_TABLE, TOKEN_TABLE, clip
from impasto.models.config import ClipConfig, UNetConfig, VaeConfig
from impasto.tensors.files.writing import TensorEntry
from impasto.tensors.stored import Tensors

_OPENCLIP = ".model."  # how the prefix of an encoder with OpenCLIP's names ends


def ldm_entries(
    family: str, unet: UNetConfig, vae: VaeConfig, encoders: Sequence[ClipConfig], tensors: Mapping[str, Tensors]
) -> list[TensorEntry]:
    entries = [*_unet(family, unet, tensors[DENOISER]), *ldm_vae_entries(vae, tensors[VAE], "first_stage_model.")]
    for index, (prefix, config) in enumerate(zip(_encoder_prefixes(family, len(encoders)), encoders, strict=True)):
        # SD 2's files hold a last layer that never runs.
        own = _encoder(replace(config, layers=config.layers + (family == "sd2")), tensors[text_role(index)])
        own = _as_openclip(own) if prefix.endswith(_OPENCLIP) else own
        entries += [replace(entry, key=prefix + entry.key) for entry in own]
    return entries


def _encoder_prefixes(family: str, count: int) -> list[str]:
    if family != "sdxl":
        return ["cond_stage_model" + (".transformer.text_model." if family == "sd1" else _OPENCLIP)]
    first = ["conditioner.embedders.0.transformer.text_model."] * (count - 1)
    return [*first, f"conditioner.embedders.{len(first)}{_OPENCLIP}"]


def _unet(family: str, config: UNetConfig, tensors: Tensors) -> Iterator[TensorEntry]:
    modules = ldm_unet_modules(config, modules_of(tensors))
    filters = ("conv_shortcut", *(("proj_in", "proj_out") if family == "sd1" else ()))
    for name, tensor in tensors.items():
        module, _, parameter = name.rpartition(".")
        shape = ldm_shape(tensor.shape, as_filter=module.endswith(filters))
        yield TensorEntry(f"model.diffusion_model.{modules[module]}.{parameter}", shape, (tensor,))


def _encoder(config: ClipConfig, tensors: Tensors) -> list[TensorEntry]:
    """Layers that never run may be absent from the source. Other programs expect them, and get zeros."""
    shapes: dict[str, tuple[int, ...]] = {
        TOKEN_TABLE: (VOCABULARY, config.width),
        POSITION_TABLE: (CHUNK_LENGTH, config.width),
        **{weight.names[0]: weight.shape for weight in clip(config, 1, config.layers, normed=True).weights},
    }
    return [TensorEntry(name, shape, (tensors[name],) if name in tensors else ()) for name, shape in shapes.items()]


def _as_openclip(entries: list[TensorEntry]) -> list[TensorEntry]:
    stacks: dict[str, list[TensorEntry]] = {}
    for entry in entries:  # in the graph's order, so q, k, v
        stacks.setdefault(openclip_name(entry.key), []).append(entry)
    renamed = []
    for key, stack in stacks.items():
        shape = (len(stack) * stack[0].shape[0], *stack[0].shape[1:])
        transposed = key == "text_projection"  # x @ W, where a linear layer computes x @ W.T
        parts = tuple(part for entry in stack for part in entry.parts)
        renamed.append(TensorEntry(key, shape[::-1] if transposed else shape, parts, transposed))
    return renamed
