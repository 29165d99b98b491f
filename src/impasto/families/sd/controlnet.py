"""ControlNets, in LDM's or diffusers' names. The sizes come from the tensors, as the small ones have many designs."""

from collections.abc import Sequence
from dataclasses import replace

from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named, under
from impasto.families.common.outline import Outline
from impasto.families.common.validate import (
    MAX_LEVELS,
    Network,
    UnusableError,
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
from impasto.models.controlnet import controlnet, hint_encoder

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
    layers = ["conv_in", *(f"blocks.{index}" for index in range(1, outline.count(f"{_HINT}.blocks"), 2))]
    config = ControlNetConfig(infer_encoder(outline), tuple(outline.outputs(f"{_HINT}.{layer}") for layer in layers))
    require_within("levels in the hint's encoder", len(config.hint_channels), MAX_LEVELS)
    require_sane_sizes(config.encoder)
    if architecture:
        _require_fit(config, architecture)
        config = replace(config, encoder=_like(config.encoder, architecture.unet))
        if settings:
            config = configs.controlnet_config(settings, config)
        require_divisible_channels("ControlNet", config.encoder)
    shapes = shapes_of(hint_encoder(config, 1, 1, 1), controlnet(config, 1, 8, 8, CHUNK_LENGTH))
    return Network(config, checked_whole("ControlNet", shapes, tensors))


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
