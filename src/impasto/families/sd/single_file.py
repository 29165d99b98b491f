"""Models that come as one file, under the names of the original LDM and SGM code."""

from functools import partial

from impasto.families.base import ModelParts
from impasto.families.common.clip import checked_clip, clip_names, infer_clip
from impasto.families.common.key_names import Named, under
from impasto.families.common.outline import Outline
from impasto.families.common.record import Record, read_record
from impasto.families.common.vae import read_vae_file
from impasto.families.common.validate import Network, UnusableError, naming, unsupported
from impasto.families.parts import PartFinder, Reading
from impasto.families.sd.architecture import Sd1, Sd2, Sdxl, StableDiffusion
from impasto.families.sd.clues import file_training
from impasto.families.sd.infer_config import infer_encoder, infer_unet, parts_tensors, usual_encoders, wanted_encoders
from impasto.families.sd.key_names import unet_names
from impasto.families.sd.validate import checked_unet, require_known_input, require_matching, unused_notes
from impasto.models.clip import TOKEN_TABLE
from impasto.models.config import OPENCLIP_G, OPENCLIP_H, ClipConfig, VaeConfig
from impasto.tensors.files.tensor_file import TensorFile

_ENCODER_PREFIXES = (
    "cond_stage_model.transformer.",
    "cond_stage_model.model.",
    "cond_stage_model.1.transformer.",  # SDXL's second, in older GGUF files
    "conditioner.embedders.0.transformer.",
    "conditioner.embedders.0.model.",
    "conditioner.embedders.1.model.",
)
_PUBLISHED_CHANNELS = (320, 384)  # the second is the refiner's


def read_file(file: TensorFile, reading: Reading) -> ModelParts:
    record = read_record(file)
    with naming(file.path.name):
        if "edm_mean" in file.tensors or "edm_vpred.sigma_max" in file.tensors:
            raise unsupported("an EDM model (Playground 2.5, CosXL)")
        unet_tensors = unet_names(under(file.tensors, "model.diffusion_model.") or _without_markers(file.tensors))
        if len(first := unet_tensors["conv_in.weight"].shape if "conv_in.weight" in unet_tensors else ()) == 4:
            require_known_input(first[1])
        family, encoders = _encoders(file, unet_tensors, record, reading.parts)
        refiner = family is Sdxl and len(encoders) == 1
        encoder_configs = [encoder.config for encoder in encoders]
        unet_config = record.correct("unet", infer_unet(unet_tensors, family, encoder_configs, record))
        require_matching(unet_config, encoder_configs)
        unet = checked_unet(unet_config, unet_tensors)

    training, notes = file_training(file, family, unet, reading.prediction, record, refiner=refiner)
    if unet_config.levels[0].channels not in _PUBLISHED_CHANNELS and not record.sections:
        notes.append(
            "The UNet has unusual sizes, and a single file does not record its attention heads or norm groups, "
            f"so those of {family.title} are assumed. If pictures are wrong, use the model's diffusers folder."
        )
    notes += unused_notes(unet, unet_tensors)
    notes += _storage_notes(file)
    architecture = family(VaeConfig(), unet.config, tuple(encoder_configs))
    open_vae = partial(read_vae_file, file)
    return ModelParts(
        "single file", architecture, training, parts_tensors(unet, encoders), open_vae, family.usual_vae, notes
    )


def _without_markers(tensors: Named) -> Named:
    return {name: tensor for name, tensor in tensors.items() if "." in name}


def _encoders(
    file: TensorFile, unet: Named, record: Record, parts: PartFinder
) -> tuple[type[StableDiffusion], list[Network[ClipConfig]]]:
    """The family and its text encoders: those that the user gave, or else the file's own, or else those around it."""
    found = {prefix: clip_names(under(file.tensors, prefix)) for prefix in _ENCODER_PREFIXES}
    found = {prefix: tensors for prefix, tensors in found.items() if TOKEN_TABLE in tensors}
    family, refiner = (_family(unet, found), len(found) == 1) if found else _lone_family(unet)
    refiner = refiner and family is Sdxl
    own, standards = list(found.values()), usual_encoders(family, refiner=refiner)

    def read_own(index: int) -> Network[ClipConfig]:
        config = infer_clip(own[index], standards[index], record.encoder_heads(index))
        return checked_clip(record.correct(f"text_encoder_{index}", config), own[index], penultimate=family is Sdxl)

    wanted = enumerate(wanted_encoders(family, refiner=refiner))
    if own:
        return family, [parts.given(each) or read_own(index) for index, each in wanted]
    return family, [parts.find(each) or Network(standards[index], {}) for index, each in wanted]


def _lone_family(unet: Named) -> tuple[type[StableDiffusion], bool]:
    """The family of a UNet that comes without text encoders, and whether it is a refiner."""
    config = infer_encoder(Outline("UNet", unet))
    if config.added_width:
        return Sdxl, config.context_width == OPENCLIP_G.width
    return Sd2 if config.context_width == OPENCLIP_H.width else Sd1, False


def _storage_notes(file: TensorFile) -> list[str]:
    notes = []
    if any(name.startswith("model_ema.diffusion_model") for name in file.tensors):
        notes.append("The file also holds EMA weights, which are not used.")
    quantised = [tensor for tensor in file.tensors.values() if tensor.quantisation]
    kept = {tensor.stored for tensor in quantised if tensor.block_type}
    on_cards = {tensor.stored for tensor in quantised if tensor.encoding} - kept
    widened = {tensor.stored for tensor in quantised} - kept - on_cards
    for types, fate in (
        (kept, "stay quantised on the CPU, OpenCL and CUDA; elsewhere they are"),
        (on_cards, "stay quantised on CUDA; elsewhere they are"),
        (widened, "are"),
    ):
        if types:
            notes.append(f"The {' and '.join(sorted(types))} weights {fate} widened to float16 in memory.")
    return notes


def _family(unet: Named, encoders: dict[str, Named]) -> type[StableDiffusion]:
    """Which family the file is of. It also makes sure that there are as many text encoders as the family needs."""
    has_added = "add_embedding.linear_1.weight" in unet
    if has_added and list(encoders) == ["conditioner.embedders.0.model."]:
        return Sdxl  # the refiner
    if has_added and list(encoders) == ["cond_stage_model.model."]:
        raise unsupported("an unCLIP model")
    if len(encoders) != (needed := 2 if has_added else 1):
        raise UnusableError(
            f"it holds {len(encoders)} text encoders and its UNet needs {needed}. Pass the whole checkpoint with -m."
        )
    if has_added:
        return Sdxl
    ((prefix, tensors),) = encoders.items()
    return Sd2 if prefix.endswith(".model.") or tensors[TOKEN_TABLE].shape[1:] == (OPENCLIP_H.width,) else Sd1
