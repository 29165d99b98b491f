"""Reading a VAE from a file or a diffusers folder. That of LDM's design, which SD and FLUX use, has two namings."""

import re
from pathlib import Path

from impasto.families.common.folders import folder_tensors
from impasto.families.common.json_config import SILU_NAMES, JsonConfig
from impasto.families.common.key_names import Named, under, with_modules
from impasto.families.common.outline import Outline
from impasto.families.common.qwen_vae import QWEN_VAE_CLASSES, is_qwen_vae, read_qwen_vae
from impasto.families.common.record import read_record
from impasto.families.common.twin_vaes import with_origin
from impasto.families.common.validate import (
    MAX_BLOCKS,
    MAX_LEVELS,
    Network,
    checked,
    damaged,
    naming,
    require_divisible,
    require_known,
    require_within,
    shapes_of,
)
from impasto.models.config import FLUX2_VAE, VaeConfig
from impasto.models.vae import MEAN_TABLE, VARIANCE_TABLE, vae_decoder, vae_encoder
from impasto.tensors.files.tensor_file import TensorFile

_VAE_ATTENTION = {
    "norm": "group_norm",
    **{"q": "to_q", "k": "to_k", "v": "to_v", "proj_out": "to_out.0"},
    **{"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"},  # diffusers before 0.17
}
_VAE_FIXED = {
    "down_block_types": "DownEncoderBlock2D",
    "in_channels": 3,
    "latents_mean": None,
    "latents_std": None,
    "mid_block_add_attention": True,
    "out_channels": 3,
    "patch_size": 2,
    "up_block_types": "UpDecoderBlock2D",
}
_UNUSED = r"(loss|model_ema)\..+|bn\.num_batches_tracked"
_TINY_VAE_FIXED = {"act_fn": "relu", "scaling_factor": 1, "shift_factor": 0, "upsample_fn": "nearest"}


def read_vae_file(file: TensorFile) -> Network[VaeConfig] | None:
    """The VAE that a file is or holds, if any."""
    tensors = under(file.tensors, "first_stage_model.") or under(file.tensors, "vae.") or file.tensors
    if not any(name.startswith("decoder.") for name in tensors):
        return None
    with naming(file.path.name):
        if is_qwen_vae(tensors):
            return read_qwen_vae(tensors)
        tensors, record = vae_names(tensors), read_record(file)
        config = record.correct("latents", record.correct("vae", infer_vae(tensors)))
        return checked_vae(with_origin(config, file), tensors)


def read_vae_folder(folder: Path) -> Network[VaeConfig]:
    settings = JsonConfig(folder / "config.json")
    with naming(folder):
        if settings.get("_class_name") in QWEN_VAE_CLASSES:
            return read_qwen_vae(folder_tensors(folder), settings)
        return checked_vae(with_origin(vae_config(settings)), vae_names(folder_tensors(folder)))


def vae_config(settings: JsonConfig) -> VaeConfig:
    settings.require(_VAE_FIXED)
    settings.choice("act_fn", "silu", SILU_NAMES)
    packed = settings.choice("_class_name", "AutoencoderKL", ("AutoencoderKL", "AutoencoderKLFlux2")) != "AutoencoderKL"
    quant_convs = bool(settings.choice("use_quant_conv", True, (True, False)))
    if settings.get("use_post_quant_conv", True) != quant_convs:
        raise settings.refusal("use_post_quant_conv" if quant_convs else "use_quant_conv")
    shift = settings.get("shift_factor")
    if shift is not None and (type(shift) not in (int, float) or not abs(shift) < 1000):
        raise settings.refusal("shift_factor")
    channels = settings.counts("block_out_channels", [64], MAX_LEVELS)
    decoder_channels = settings.counts("decoder_block_out_channels", channels, MAX_LEVELS)
    return VaeConfig(
        tuple(channels),
        blocks=settings.count("layers_per_block", 1),
        latent_channels=settings.count("latent_channels", 4),
        groups=settings.count("norm_num_groups", 32),
        quant_convs=quant_convs,
        decoder_channels=() if decoder_channels == channels else tuple(decoder_channels),
        statistics_eps=settings.number("batch_norm_eps", FLUX2_VAE.statistics_eps) if packed else 0,
        scaling=0 if shift is None else settings.number("scaling_factor", 0.18215),
        shift=shift or 0,
    )


def require_plain_tiny_vae(settings: JsonConfig) -> None:
    settings.require(_TINY_VAE_FIXED)


def infer_vae(tensors: Named) -> VaeConfig:
    outline = Outline("VAE", tensors)
    levels = reversed(range(outline.count("decoder.up_blocks")))
    channels = decoder_channels = tuple(outline.outputs(f"decoder.up_blocks.{n}.resnets.0.conv1") for n in levels)
    if packed := MEAN_TABLE in tensors or VARIANCE_TABLE in tensors:  # FLUX.2's also comes with a narrower decoder
        channels = tuple(outline.outputs(f"encoder.down_blocks.{n}.resnets.0.conv1") for n in range(len(channels)))
    return VaeConfig(
        channels,
        blocks=outline.count("decoder.up_blocks.0.resnets") - 1,
        latent_channels=outline.inputs("decoder.conv_in"),
        quant_convs=outline.has("quant_conv") or outline.has("post_quant_conv"),
        decoder_channels=() if decoder_channels == channels else decoder_channels,
        statistics_eps=FLUX2_VAE.statistics_eps if packed else 0,
    )


def checked_vae(config: VaeConfig, tensors: Named) -> Network[VaeConfig]:
    """The VAE with its tensors checked. Whether it suits a model is for `Architecture.vae_misfit` to say."""
    require_within("VAE levels", len(config.channels), MAX_LEVELS)
    require_within("residual blocks in a level", config.blocks, MAX_BLOCKS)
    if len(config.decoder_channels) not in (0, len(config.channels)):
        raise damaged("the halves of the VAE have unequal counts of levels")
    for channels in (*config.channels, *config.decoder_channels):
        require_divisible("VAE", channels, config.groups, "groups")
    shapes = shapes_of(vae_decoder(config, 1, 1, 1), vae_encoder(config, 1, config.scale, config.scale))
    if config.statistics_eps:
        shapes = {**shapes, **dict.fromkeys((MEAN_TABLE, VARIANCE_TABLE), (4 * config.latent_channels,))}
    used = checked("VAE", shapes, tensors)
    if config.latent_channels != VaeConfig.latent_channels:  # SD's VAEs come with all sorts of leftovers
        require_known("VAE", tensors, used, _UNUSED)
    return Network(config, used)


def vae_names(tensors: Named) -> Named:
    """LDM numbers the decoder's levels from the largest picture, diffusers from the smallest."""
    top = max((int(match[1]) for name in tensors if (match := re.match(r"decoder\.up\.([0-9])\.", name))), default=0)

    def level(side: str, number: str) -> str:
        return f"{side}_blocks.{top - int(number) if side == 'up' else number}"

    def rename(module: str) -> str:
        match module.split("."):
            case ["encoder", "quant_conv" as layer] | ["decoder", "post_quant_conv" as layer]:  # FLUX.2's own code
                return layer
            case [half, "norm_out"]:
                return f"{half}.conv_norm_out"
            case [half, "mid", "attn_1", layer] | [half, "mid_block", "attentions", "0", layer]:
                return f"{half}.mid_block.attentions.0.{_VAE_ATTENTION.get(layer, layer)}"
            case [half, "mid", "block_1" | "block_2" as block, layer]:
                return f"{half}.mid_block.resnets.{int(block[-1]) - 1}.{layer}"
            case [half, "up" | "down" as side, number, "block", index, layer] if re.fullmatch("[0-9]", number):
                layer = "conv_shortcut" if layer == "nin_shortcut" else layer
                return f"{half}.{level(side, number)}.resnets.{index}.{layer}"
            case [half, "up" | "down" as side, number, _, "conv"] if re.fullmatch("[0-9]", number):
                return f"{half}.{level(side, number)}.{side}samplers.0.conv"
        return module

    renamed = {module: rename(module) for module in {name.rpartition(".")[0] for name in tensors}}
    return with_modules(tensors, renamed)
