"""The files that belong to a model because they bear its name, as in A1111: its VAE and its config."""

import os
from collections.abc import Hashable
from pathlib import Path

from impasto._files import Location, stamp, user_path
from impasto.checkpoints.usual_folders import folders_beside
from impasto.families.sd.ldm_config import config_beside

OWN_VAE = "none"  # asks for the VAE inside the model, whatever lies beside it
_SUFFIXES = (".safetensors", ".pt", ".ckpt", ".pth")


def means_own_vae(vae: object) -> bool:
    return isinstance(vae, str) and vae.lower() == OWN_VAE


def choose_vae(model: Location | None, vae: Location | None) -> tuple[Location | None, list[str]]:
    """The VAE that replaces the model's own, if any, and a note if the user did not name it."""
    if vae is not None:
        return None if means_own_vae(vae) else vae, []
    if isinstance(model, str | os.PathLike) and (found := vae_beside(user_path(model).absolute())):
        return found, [f"The VAE is {found.name}, since it has the model's name. For the model's own, pass --vae none."]
    return None, []


def vae_beside(model: Path) -> Path | None:
    """For anime.safetensors: anime.vae.pt beside it, or else anime.vae.pt or anime.pt in its installation's VAEs."""
    if not os.path.isfile(model):  # noqa: PTH113 (pathlib's fails on a name that is too long)
        return None
    places = [(model.parent, ".vae"), (model.parent, ".VAE")]
    places += [(folder, mark) for folder in folders_beside(model, "VAE") for mark in (".vae", "")]
    paths = (folder / f"{model.stem}{mark}{suffix}" for folder, mark in places for suffix in _SUFFIXES)
    return next(filter(os.path.isfile, paths), None)


def model_stamp(location: Location) -> Hashable:
    """A value that changes with a model's files, and when a config or VAE appears beside it, changes or goes."""
    path = user_path(location).absolute()
    return tuple(each and (each, stamp(each)) for each in (path, config_beside(path), vae_beside(path)))
