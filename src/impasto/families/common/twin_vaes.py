"""Tells FLUX.1's VAE from SD 3's. Their tensors have the same names and shapes, and their latents are unrelated."""

import re
from dataclasses import replace
from typing import NamedTuple

from impasto.families.latents import FLUX1_LATENTS, SD3_LATENTS
from impasto.models.config import FLUX1_VAE, SD3_VAE, VaeConfig
from impasto.tensors.files.tensor_file import TensorFile


class Twin(NamedTuple):
    scale: float
    denoisers: str  # a pattern for the keys of the denoisers that come with it
    names: str  # and one for its files' names, in lower case and without punctuation


TWINS = {
    FLUX1_VAE.origin: Twin(FLUX1_LATENTS.scale, r"double_blocks\.|cap_embedder\.", "flux|zimage|chroma|^ae"),
    SD3_VAE.origin: Twin(SD3_LATENTS.scale, r"joint_blocks\.", "sd3|stablediffusion3"),
}


def with_origin(config: VaeConfig, file: TensorFile | None = None) -> VaeConfig:
    """The config with whose VAE it is: by the scale that it states, the denoiser beside it, or its file's name."""
    if config.latent_channels != SD3_VAE.latent_channels or config.quant_convs:
        return config
    keys, name = (" ".join(file.tensors), re.sub(r"[\W_]", "", file.path.stem.lower())) if file else ("", "")
    clues = (
        [origin for origin, twin in TWINS.items() if twin.scale == config.scaling],
        [origin for origin, twin in TWINS.items() if re.search(twin.denoisers, keys)],
        [origin for origin, twin in TWINS.items() if re.search(twin.names, name)],
    )
    return replace(config, origin=next((found[0] for found in clues if len(found) == 1), ""))
