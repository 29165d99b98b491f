"""Models and VAEs that come as one file, under the names of the original LDM and SGM code."""

from impasto.checkpoints.checkpoint import Prediction
from impasto.checkpoints.detect import CHECKPOINT, VAE, kind_of, require_checkpoint
from impasto.errors import ModelError
from impasto.families.base import Parts
from impasto.families.common import validate
from impasto.families.common.validate import Network, UnusableError, naming, unsupported
from impasto.families.sd.infer_config import infer_clip, infer_unet, infer_vae, standard_encoders
from impasto.families.sd.key_names import Named, clip_names, under, unet_names, vae_names
from impasto.families.sd.record import read_record
from impasto.families.sd.training import file_training
from impasto.models.clip import TOKEN_TABLE
from impasto.models.config import FAMILY_NAMES, OPENCLIP_H, Family, VaeConfig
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


def read_file(file: TensorFile, prediction: Prediction | None) -> Parts:
    require_checkpoint(file)
    record = read_record(file)
    with naming(file.path.name):
        if "edm_mean" in file.tensors or "edm_vpred.sigma_max" in file.tensors:
            raise unsupported("an EDM model (Playground 2.5, CosXL)")
        unet_tensors = unet_names(under(file.tensors, "model.diffusion_model."))
        if len(first := unet_tensors["conv_in.weight"].shape if "conv_in.weight" in unet_tensors else ()) == 4:
            validate.require_known_input(first[1])
        found = {prefix: clip_names(under(file.tensors, prefix)) for prefix in _ENCODER_PREFIXES}
        found = {prefix: tensors for prefix, tensors in found.items() if TOKEN_TABLE in tensors}
        family = _family(unet_tensors, found)
        refiner = family == "sdxl" and len(found) == 1
        encoders, standards = [], standard_encoders(family, refiner=refiner)
        for index, tensors in enumerate(found.values()):
            config = infer_clip(tensors, standards[index], record.encoder_heads(index))
            config = record.correct(f"text_encoder_{index}", config)
            encoders.append(validate.checked_clip(config, tensors, penultimate=family == "sdxl"))
        encoder_configs = [encoder.config for encoder in encoders]
        unet_config = record.correct("unet", infer_unet(unet_tensors, family, encoder_configs, record))
        validate.require_matching(unet_config, encoder_configs)
        unet = validate.checked_unet(unet_config, unet_tensors)

    training, notes = file_training(file, family, unet, prediction, refiner=refiner)
    training = record.correct("training", training)
    if unet_config.levels[0].channels not in _PUBLISHED_CHANNELS and not record.sections:
        notes.append(
            "The UNet has unusual sizes, and a single file does not record its attention heads or norm groups, "
            f"so those of {FAMILY_NAMES[family]} are assumed. If pictures are wrong, use the model's diffusers folder."
        )
    notes += validate.unused_notes(unet, unet_tensors)
    if any(name.startswith("model_ema.diffusion_model") for name in file.tensors):
        notes.append("The file also holds EMA weights, which are not used.")
    kept = {tensor.stored for tensor in file.tensors.values() if tensor.block_type}
    widened = {tensor.stored for tensor in file.tensors.values() if tensor.quantisation} - kept
    for types, fate in (kept, "stay quantised on the CPU and OpenCL; elsewhere they are"), (widened, "are"):
        if types:
            notes.append(f"The {' and '.join(sorted(types))} weights {fate} widened to float16 in memory.")
    return Parts("single file", family, unet, encoders, lambda: _vae(file), training, notes)


def read_vae_file(file: TensorFile) -> Network[VaeConfig]:
    """A VAE in either naming, or the one inside a checkpoint."""
    kind = kind_of(file)
    if kind in (VAE, CHECKPOINT) and (vae := _vae(file)):
        return vae
    what = "a checkpoint without a VAE" if kind is CHECKPOINT else kind.phrase
    raise ModelError(f"{file.path.name} is {what}. --vae takes a VAE, or a checkpoint that holds one.")


def _vae(file: TensorFile) -> Network[VaeConfig] | None:
    tensors = under(file.tensors, "first_stage_model.") or file.tensors
    if not any(name.startswith("decoder.") for name in tensors):
        return None
    with naming(file.path.name):
        tensors = vae_names(tensors)
        return validate.checked_vae(read_record(file).correct("vae", infer_vae(tensors)), tensors)


def _family(unet: Named, encoders: dict[str, Named]) -> Family:
    """Also makes sure that there are as many text encoders as the family needs."""
    has_added = "add_embedding.linear_1.weight" in unet
    if has_added and list(encoders) == ["conditioner.embedders.0.model."]:
        return "sdxl"  # the refiner
    if has_added and list(encoders) == ["cond_stage_model.model."]:
        raise unsupported("an unCLIP model")
    if len(encoders) != (needed := 2 if has_added else 1):
        raise UnusableError(
            f"it holds {len(encoders)} text encoders and its UNet needs {needed}. Pass the whole checkpoint with -m."
        )
    if has_added:
        return "sdxl"
    ((prefix, tensors),) = encoders.items()
    return "sd2" if prefix.endswith(".model.") or tensors[TOKEN_TABLE].shape[1:] == (OPENCLIP_H.width,) else "sd1"
