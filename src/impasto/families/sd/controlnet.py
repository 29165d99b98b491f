"""ControlNets, in LDM's or diffusers' names. The sizes come from the tensors, as the small ones have many designs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named, under
from impasto.families.common.outline import Outline
from impasto.families.common.validate import (
    MAX_BLOCKS,
    MAX_LAYERS,
    MAX_LEVELS,
    Network,
    Shapes,
    UnusableError,
    checked,
    checked_whole,
    require_within,
    shapes_of,
)
from impasto.families.sd import configs
from impasto.families.sd.architecture import ARCHITECTURES, StableDiffusion
from impasto.families.sd.infer_config import infer_encoder
from impasto.families.sd.key_names import controlnet_names
from impasto.families.sd.validate import require_divisible_channels, require_sane_sizes
from impasto.models.clip import CHUNK_LENGTH
from impasto.models.config import ControlNetConfig, UNetConfig
from impasto.models.controlnet import TASK_TABLE, controlnet, hint_encoder
from impasto.tensors.files.tensor_file import FileTensor
from impasto.tensors.patches import LowRank, PatchedTensor
from impasto.tensors.stored import Tensors

CONTROL_LORA_MARK = "lora_controlnet"
# The place of each kind of hint among a union ControlNet's. The last two are only in the ProMax file.
UNION_TASKS = {
    **{"pose": 0, "depth": 1, "softedge": 2, "scribble": 2, "canny": 3, "lineart": 3, "mlsd": 3},
    **{"normal": 4, "seg": 5, "tile": 6, "inpaint": 7},
}
_HINT = "controlnet_cond_embedding"


def read_controlnet(
    found: Named, settings: JsonConfig | None, architecture: StableDiffusion | None
) -> Network[ControlNetConfig]:
    """`settings` are a folder's. Without an `architecture` to fit, the config is only good for describing the file."""
    tensors = controlnet_names(under(found, "control_model.") or found)
    outline = Outline("ControlNet", tensors)
    if (inputs := (outline.inputs("conv_in"), outline.inputs(f"{_HINT}.conv_in"))) != (4, 3):
        raise UnusableError(
            f"this ControlNet takes a latent of {inputs[0]} channels and a hint of {inputs[1]}, which is not "
            "supported. Use one for 4 and 3."
        )
    config = ControlNetConfig(infer_encoder(outline), _hint_channels(outline))
    require_within("levels in the hint's encoder", len(config.hint_channels), MAX_LEVELS)
    require_sane_sizes(config.encoder)
    if TASK_TABLE in tensors:
        config, tensors = _union(config, outline, tensors)
    if architecture:
        _require_fit(config, architecture)
        config = replace(config, encoder=_like(config.encoder, architecture.unet))
        if settings:
            config = configs.controlnet_config(settings, config)
        require_divisible_channels("ControlNet", config.encoder)
    return Network(config, checked_whole("ControlNet", _shapes(config), tensors))


def read_control_lora(found: Named, architecture: StableDiffusion) -> Network[ControlNetConfig]:
    """A ControlNet that holds its large weights as LoRAs on the UNet's. `on_unet` makes an ordinary one of it."""
    tensors = controlnet_names({name: tensor for name, tensor in found.items() if name != CONTROL_LORA_MARK})
    outline, unet = Outline("Control-LoRA", tensors), architecture.unet
    encoder = replace(unet, levels=tuple(replace(level, up=()) for level in unet.levels), in_channels=4)
    config = ControlNetConfig(encoder, _hint_channels(outline))
    require_within("levels in the hint's encoder", len(config.hint_channels), MAX_LEVELS)
    shapes, wanted = _shapes(config), {}
    for name, tensor in tensors.items():
        layer, _, part = name.rpartition(".")
        shape, up = shapes.get(f"{layer}.weight", ()), tensors.get(f"{layer}.up")
        if part in ("up", "down") and shape and up and len(up.shape) > 1 and f"{layer}.down" in tensors:
            fits = tensor.size == up.shape[1] * (shape[0] if part == "up" else math.prod(shape[1:]))
        else:
            fits = name in shapes and tensor.size == math.prod(shapes[name])
        if not fits or config.scale != architecture.vae.scale:
            raise UnusableError(
                f"this Control-LoRA does not fit: {tensor.key[:100]!a} has no place in this model. "
                "Stability's are for SDXL."
            )
        wanted[name] = tensor.shape
    own = {name: shape for name, shape in shapes.items() if name.startswith("controlnet_")}
    return Network(config, checked("Control-LoRA", wanted | own, tensors))


def on_unet(config: ControlNetConfig, own: Tensors, unet: Tensors) -> Tensors:
    """A Control-LoRA's tensors as a ControlNet's. What it does not hold is the UNet's."""
    tensors = {}
    for name, shape in _shapes(config).items():
        tensor, layer = own.get(name) or unet[name], name.removesuffix(".weight")
        if isinstance(tensor, FileTensor) and tensor.shape[1:2] > shape[1:2]:  # an inpainting model's first filter
            tensor = tensor.columns(0, shape[1])
        factors = {part: own[f"{layer}.{part}"] for part in ("up", "down") if f"{layer}.{part}" in own}
        tensors[name] = PatchedTensor(tensor, (LowRank(factors, 1.0),)) if factors else tensor
    return tensors


@lru_cache(4)
def _shapes(config: ControlNetConfig) -> Shapes:
    shapes = shapes_of(hint_encoder(config, 1, 1, 1), controlnet(config, 1, 8, 8, CHUNK_LENGTH))
    return {**shapes, TASK_TABLE: (config.tasks, config.encoder.levels[0].channels)} if config.tasks else shapes


def _hint_channels(outline: Outline) -> tuple[int, ...]:
    layers = ["conv_in", *(f"blocks.{index}" for index in range(1, outline.count(f"{_HINT}.blocks"), 2))]
    return tuple(outline.outputs(f"{_HINT}.{layer}") for layer in layers)


def _union(config: ControlNetConfig, outline: Outline, tensors: Named) -> tuple[ControlNetConfig, Named]:
    """Of each attention's stacked q, k and v, only v is used."""
    tasks, layers = (*tensors[TASK_TABLE].shape, 0)[0], outline.count("transformer_layes")
    require_within("kinds of hint in the ControlNet", tasks, MAX_LAYERS)
    require_within("layers for the kind of hint", layers, MAX_BLOCKS)
    own = dict(tensors)
    for name, tensor in tensors.items():
        if ".attn.in_proj_" in name and tensor.shape[:1] == (3 * config.encoder.levels[0].channels,):
            own[name.replace("in_proj_", "values.")] = own.pop(name).split(3)[2]
    width = outline.inputs("control_add_embedding.linear_1") // tasks // 2 * 2
    return replace(config, tasks=tasks, task_layers=layers, task_width=width), own


def controlnet_family(config: ControlNetConfig) -> type[StableDiffusion] | None:
    """The family that a ControlNet is for; None unless it has the sizes of a published model."""
    return next((type(model) for model in ARCHITECTURES.values() if not _misfit(config, model)), None)


def _like(encoder: UNetConfig, unet: UNetConfig) -> UNetConfig:
    """What leaves no trace in the tensors is as in the UNet, of which a ControlNet is a copy."""
    levels = tuple(replace(own, heads=other.heads) for own, other in zip(encoder.levels, unet.levels, strict=True))
    return replace(
        encoder,
        levels=levels,
        context_width=unet.context_width,
        groups=unet.groups,
        eps=unet.eps,
        size_width=unet.size_width,
    )


def _require_fit(config: ControlNetConfig, architecture: StableDiffusion) -> None:
    if misfit := _misfit(config, architecture):
        model = "the SDXL refiner" if architecture.is_refiner else architecture.title
        if (family := controlnet_family(config)) and family.title != model:
            misfit = f"it is for {family.title}, and the model is {model}"
        raise UnusableError(f"this ControlNet does not fit: {misfit}. Use one made for the model's architecture.")


def _misfit(config: ControlNetConfig, architecture: StableDiffusion) -> str | None:
    own, unet = config.encoder, architecture.unet
    pairs: dict[str, Sequence[object]] = {
        "channels": [[level.channels for level in side.levels] for side in (own, unet)],
        "blocks per level": [[len(level.down) for level in side.levels] for side in (own, unet)],
        "a prompt width of": [own.context_width or unet.context_width, unet.context_width],  # 0: it has no attention
        "an added conditioning of": [own.added_width, unet.added_width],
        "a guidance embedding of": [own.guidance_width, own.guidance_width and unet.guidance_width],
        "a latent scale of": [config.scale, architecture.vae.scale],
    }
    for what, (its, needed) in pairs.items():
        if its != needed:
            return f"it has {what} {its} where the model has {needed}"
    return None
