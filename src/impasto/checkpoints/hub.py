"""Downloads models that are named by their Hugging Face id. Only the files that the loader reads are fetched."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import Literal

from impasto.errors import ModelError
from impasto.families.base import VAE, Family
from impasto.families.common.folders import file_names, weight_files
from impasto.families.common.text_encoders import Design, encoder_designs
from impasto.families.registry import family_of_folder

Want = Literal["model", "model without vae", "vae", "add-on", "anything"]  # an add-on is one network, at the top

_ID = re.compile(r"[A-Za-z0-9][\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".safetensor", ".sft", ".ckpt", ".pt", ".pth", ".bin", ".gguf", ".json")
_SCHEDULER = "scheduler/scheduler_config.json"
_CONFIG = re.compile(rf"model_index\.json|{_SCHEDULER}|\w+/config\.json")
_LONE_CONFIGS = {"vae": ("vae/config.json", "config.json"), "add-on": ("config.json",)}
_TIMEOUT_SECONDS = 15


def is_hub_id(name: str) -> bool:
    """Whether this is `owner/name`, and not a mistyped path that ends like a file or starts with a folder here."""
    looks_local = name.lower().endswith(_FILE_SUFFIXES) or Path(name.partition("/")[0]).is_dir()
    return bool(_ID.fullmatch(name)) and not looks_local


def fetch(repo: str, want: Want, without: Collection[Design] = ()) -> Path:
    """Download a model and return its folder or file. A complete copy in the cache is used without asking the network.

    Text encoders of the designs `without` are left out.
    """
    import huggingface_hub as hub
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    wants: list[Want] = ["model", "add-on"] if want == "anything" else [want]
    try:
        if folder := next(filter(None, (_cached(repo, one, without) for one in wants)), None):
            return folder
        files = [entry.rfilename for entry in hub.HfApi().model_info(repo, timeout=_TIMEOUT_SECONDS).siblings or []]
        if (
            wants[-1] == "add-on"
            and _own_file(repo) in files
            and not ("model_index.json" in files or weight_files(files))
        ):
            return _download(repo, [_own_file(repo)]) / _own_file(repo)
        is_lone = "config.json" in files and "model_index.json" not in files
        want = wants[-1] if is_lone else wants[0]
        if want in _LONE_CONFIGS:
            network = VAE if want == "vae" and "vae/config.json" in files else "."
            return _download(repo, _network_files(repo, files, [network]))
        return _download_model(repo, files, want, without)
    except ModelError:
        raise
    except GatedRepoError as error:
        raise ModelError(
            f"{repo} is gated. Accept its terms on its Hugging Face page, then log in with `hf auth login`."
        ) from error
    except RepositoryNotFoundError as error:
        raise ModelError(
            f"{repo} is neither a file or folder here nor a model on Hugging Face. "
            "Check the name; for a private model, log in with `hf auth login`."
        ) from error
    except Exception as error:  # each version of the client has its own HTTP library, with its own errors
        cause = str(error).strip().partition("\n")[0][:160] or type(error).__name__
        raise ModelError(
            f"{repo} is not a file or folder here, and could not be fetched from Hugging Face ({cause}). "
            "Check the name, the connection and the free disk space, and try again."
        ) from error


def _download(repo: str, names: Iterable[str]) -> Path:
    """Download these files in order, each with a progress bar on stderr, and return the repository's folder."""
    from huggingface_hub import hf_hub_download

    return [Path(hf_hub_download(repo, name)).parents[name.count("/")] for name in names][-1]


def _download_model(repo: str, files: list[str], want: Want, without: Collection[Design]) -> Path:
    """The configs come first, since they show the family. Weights come last, so that a part never looks whole."""
    configs = list(filter(_CONFIG.fullmatch, files))
    if not configs or not (family := family_of_folder(folder := _download(repo, configs))):
        raise ModelError(
            f"{repo} is not a model of a supported family in diffusers' layout. "
            "If it offers one as a single file, download that and pass it with -m."
        )
    tokenizers = [name for name in files if re.fullmatch(family.tokenizer_files, name)]
    return _download(repo, [*tokenizers, *_network_files(repo, files, _networks(family, folder, want, without))])


def _networks(family: Family, folder: Path, want: Want, without: Collection[Design]) -> list[str]:
    names = (name for name in family.network_folders(folder) if name != VAE or want == "model")
    return [
        name for name in names if not (folder / name).is_dir() or encoder_designs(folder / name).isdisjoint(without)
    ]


def _own_file(repo: str) -> str:
    """The file of an add-on that is not in diffusers' layout, such as madebyollin/taef2."""
    return f"{repo.partition('/')[2]}.safetensors"


def _cached(repo: str, want: Want, without: Collection[Design]) -> Path | None:
    """The model's folder in the cache, if every network that is wanted is there."""
    from huggingface_hub import try_to_load_from_cache

    if want == "add-on" and isinstance(found := try_to_load_from_cache(repo, _own_file(repo)), str):
        return Path(found)
    for name in _LONE_CONFIGS.get(want, (_SCHEDULER,)):
        if isinstance(found := try_to_load_from_cache(repo, name), str):
            folder, parts = Path(found).parents[name.count("/")], [Path(found).parent]
            if want not in _LONE_CONFIGS:
                if not (family := family_of_folder(folder)):
                    return None
                parts = [folder / network for network in _networks(family, folder, want, without)]
            if all("config.json" in (names := file_names(part)) and weight_files(names) for part in parts):
                return folder
    return None


def _network_files(repo: str, files: list[str], folders: Iterable[str]) -> list[str]:
    """The configs and then the weights of the networks in these folders."""
    configs, weights = [], []
    for folder in map(PurePosixPath, folders):
        names = [path.name for path in map(PurePosixPath, files) if path.parent == folder]
        if "config.json" not in names or not (chosen := weight_files(names)):
            raise ModelError(
                f"{repo} has no config.json with .safetensors or .bin weights in {folder}/. "
                "Use a repository in diffusers' layout, or download the model's file and name that."
            )
        configs.append(str(folder / "config.json"))
        weights += [str(folder / name) for name in chosen]
    return configs + weights
