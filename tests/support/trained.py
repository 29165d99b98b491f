"""Trained VAEs from the model hub, and a photograph to run them on.

The photograph is NASA's portrait of Eileen Collins, which is in the public domain. This copy is scikit-image's.
"""

import json
import os
from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import Image

from support.downloads import downloaded
from support.oracles import seeded_module

REPOSITORIES = {"sd15": "stabilityai/sd-vae-ft-mse", "sdxl": "stabilityai/sdxl-vae"}
DECODER_VARIABLE = "IMPASTO_TEST_DECODER"  # names a file that tools/round_decoder.py wrote


def photograph(size):
    with Image.open(Path(__file__).parents[1] / "samples" / "astronaut.jpg") as picture:
        return picture.resize((size, size), Image.Resampling.LANCZOS)


def hub_folder(name):
    """The folder of a name in REPOSITORIES, in the hub's cache."""
    return downloaded(REPOSITORIES[name])


def hub_vae(name):
    return diffusers.AutoencoderKL.from_pretrained(hub_folder(name)).requires_grad_(False)


def encoded(vae, picture):
    """The mean of a picture's latent, unscaled: [1, 4, height / 8, width / 8]."""
    pixels = torch.from_numpy(np.asarray(picture, np.float32) / 127.5 - 1)
    return vae.encode(pixels.permute(2, 0, 1)[None].to(vae.device)).latent_dist.mean


def rounded_decoder():
    """The VAE and the photograph's latent in the file that DECODER_VARIABLE names, or None. The encoder is seeded."""
    if not os.environ.get(DECODER_VARIABLE):
        return None
    with np.load(os.environ[DECODER_VARIABLE]) as file:
        arrays = dict(file)
    with torch.device("meta"):
        vae = diffusers.AutoencoderKL.from_config(json.loads(arrays["config"].item()))
    for part in ("encoder", "quant_conv"):
        seeded_module(getattr(vae, part), "vae")
    state = {
        key: torch.from_numpy(arrays[key] * arrays.get(f"{key}.scales", 1)) if tensor.is_meta else tensor
        for key, tensor in vae.state_dict().items()
    }
    vae.load_state_dict(state, assign=True)
    return vae.eval().requires_grad_(False), torch.from_numpy(arrays["latent"])
