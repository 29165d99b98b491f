"""IP-Adapters' files, as safetensors or as the nested dicts of a .bin."""

from dataclasses import replace

from impasto.families.common.key_names import Named
from impasto.families.common.outline import Outline
from impasto.families.common.validate import (
    MAX_BLOCKS,
    Network,
    UnusableError,
    checked_whole,
    damaged,
    require_divisible,
    require_within,
)
from impasto.families.sd.architecture import ARCHITECTURES, StableDiffusion
from impasto.models.config import UNetConfig
from impasto.models.ip_adapter import HEAD_SIZE, QUERY_TABLE, IPAdapterConfig, cross_attentions, ip_adapter

_FACE_WIDTH = 512  # of InsightFace's embedding, which no CLIP that adapters use has
_MOST_TOKENS = 256


def read_ip_adapter(found: Named, architecture: StableDiffusion) -> Network[IPAdapterConfig]:
    tensors = _flat(found)
    _require_fit(tensors, architecture)
    config = _config(Outline("IP-Adapter", tensors), tensors, architecture.unet)
    graph = ip_adapter(config, 1)
    shapes = {weight.names[0]: weight.shape for weight in graph.weights[:-1]}
    stacked = zip(graph.weights[-1].names, (channels for _, channels in config.layers for _ in "kv"), strict=True)
    shapes |= {name: (channels, config.context_width) for name, channels in stacked}
    if config.design == "plus":
        shapes[QUERY_TABLE] = (1, config.tokens, config.width)
    return Network(config, checked_whole("IP-Adapter", shapes, tensors))


def ip_adapter_family(found: Named) -> StableDiffusion | None:
    """The published architecture that an adapter is for."""
    tensors = _flat(found)
    return next((each for each in ARCHITECTURES.values() if _keys(tensors) == _needed(each.unet)), None)


def _flat(tensors: Named) -> Named:
    return {name.replace("/", "."): tensor for name, tensor in tensors.items()}


def _keys(tensors: Named) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in tensors.items() if name.endswith(".to_k_ip.weight")}


def _needed(unet: UNetConfig) -> dict[str, tuple[int, ...]]:
    layers = enumerate(cross_attentions(unet))
    return {f"ip_adapter.{2 * n + 1}.to_k_ip.weight": (channels, unet.context_width) for n, (_, channels) in layers}


def _require_fit(tensors: Named, architecture: StableDiffusion) -> None:
    if _keys(tensors) == _needed(architecture.unet):
        return
    model = "the SDXL refiner" if architecture.is_refiner else architecture.title
    misfit = f"its {len(_keys(tensors))} layers are not those of this {model} model"
    if (family := ip_adapter_family(tensors)) and family.title != model:
        misfit = f"it is for {family.title}, and the model is {model}"
    raise UnusableError(f"this IP-Adapter does not fit: {misfit}. Use one made for the model's architecture.")


def _config(outline: Outline, tensors: Named, unet: UNetConfig) -> IPAdapterConfig:
    first = next((layer for layer in ("proj", "proj_in", "proj.0") if outline.has(f"image_proj.{layer}")), "proj")
    config = IPAdapterConfig("plain", outline.inputs(f"image_proj.{first}"), unet.context_width, cross_attentions(unet))
    width = outline.outputs(f"image_proj.{first}")
    is_mlp = first == "proj.0" and not outline.has("image_proj.proj.3")
    if (
        is_mlp
        or (first == "proj_in" and config.image_width == _FACE_WIDTH)
        or any("_lora." in each for each in tensors)
    ):
        raise UnusableError(
            "this is a FaceID or InstantID adapter, which needs a face recognition model and is not supported. "
            "Use a plus-face adapter, which needs only CLIP."
        )
    if first == "proj.0":
        return replace(config, design="full", width=width)
    if first == "proj":
        require_within("tokens in the IP-Adapter", width // unet.context_width, _MOST_TOKENS)
        return replace(config, tokens=width // unet.context_width)
    if len(queries := tensors[QUERY_TABLE].shape if QUERY_TABLE in tensors else ()) != 3:
        raise damaged(f"the IP-Adapter lacks a usable {QUERY_TABLE}")
    inner, depth = outline.outputs("image_proj.layers.0.0.to_q"), outline.count("image_proj.layers")
    require_within("tokens in the IP-Adapter", queries[1], _MOST_TOKENS)
    require_within("layers in the IP-Adapter's resampler", depth, MAX_BLOCKS)
    require_divisible("IP-Adapter", inner, HEAD_SIZE, "channels of a head")
    hidden, heads = outline.outputs("image_proj.layers.0.1.1"), inner // HEAD_SIZE
    return replace(config, design="plus", tokens=queries[1], width=width, depth=depth, heads=heads, hidden_width=hidden)
