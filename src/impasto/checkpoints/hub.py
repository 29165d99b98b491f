"""Downloads models that are named by their Hugging Face id. Only the files that the loader reads are fetched."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Literal

from impasto.errors import ModelError
from impasto.families.common.folders import file_names, weight_files
from impasto.families.common.json_config import JsonConfig

Want = Literal["model", "model without vae", "vae", "add-on", "anything"]  # an add-on is one network, at the top

_ID = re.compile(r"[A-Za-z0-9][\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".safetensor", ".sft", ".ckpt", ".pt", ".pth", ".bin", ".gguf", ".json")
_MODEL_CONFIGS = (
    "model_index.json",
    "scheduler/scheduler_config.json",
    "vae/config.json",  # it has the latent scale, which is needed even with another VAE
    *(f"tokenizer{n}/{name}.json" for n in ("", "_2") for name in ("special_tokens_map", "tokenizer_config")),
)
_ENCODERS = ("text_encoder", "text_encoder_2")
_LONE_CONFIGS = {"vae": ("vae/config.json", "config.json"), "add-on": ("config.json",)}
_TIMEOUT_SECONDS = 15


def is_hub_id(name: str) -> bool:
    """Whether this is `owner/name`, and not a mistyped path that ends like a file or starts with a folder here."""
    looks_local = name.lower().endswith(_FILE_SUFFIXES) or Path(name.partition("/")[0]).is_dir()
    return bool(_ID.fullmatch(name)) and not looks_local


def fetch(repo: str, want: Want) -> Path:
    """Download a model and return its folder. A complete copy in the cache is used without asking the network."""
    import huggingface_hub as hub
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    wants: list[Want] = ["model", "add-on"] if want == "anything" else [want]
    try:
        if folder := next(filter(None, (_cached(repo, one) for one in wants)), None):
            return folder
        files = [entry.rfilename for entry in hub.HfApi().model_info(repo, timeout=_TIMEOUT_SECONDS).siblings or []]
        is_lone = "config.json" in files and "model_index.json" not in files
        for name in _needed(repo, files, wants[-1] if is_lone else wants[0]):
            path = Path(hub.hf_hub_download(repo, name))  # draws its progress bar on stderr
            folder = path.parents[name.count("/")]
        assert folder
        return folder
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


def _networks(want: Want, encoders: Sequence[str]) -> list[str]:
    return [*encoders, *(["vae"] if want == "model" else []), "unet"]


def _cached_encoders(folder: Path) -> Sequence[str]:
    if JsonConfig(folder / "model_index.json", optional=True).get("requires_aesthetics_score"):
        return _ENCODERS[1:]  # the refiner
    is_sdxl = JsonConfig(folder / "unet" / "config.json", optional=True).get("addition_embed_type")
    return _ENCODERS if is_sdxl else _ENCODERS[:1]


def _cached(repo: str, want: Want) -> Path | None:
    """The model's folder in the cache, if every network that is wanted is there."""
    from huggingface_hub import try_to_load_from_cache

    for name in _LONE_CONFIGS.get(want, ("scheduler/scheduler_config.json",)):
        if isinstance(found := try_to_load_from_cache(repo, name), str):
            folder = Path(found).parents[name.count("/")]
            parts = [Path(found).parent]
            if want not in _LONE_CONFIGS:
                parts = [folder / network for network in _networks(want, _cached_encoders(folder))]
            if all("config.json" in (names := file_names(part)) and weight_files(names) for part in parts):
                return folder
    return None


def _needed(repo: str, files: list[str], want: Want) -> list[str]:
    """The files to download. Configs come before weights, so that an interrupted download never looks complete."""
    if want in _LONE_CONFIGS:
        configs, folders = [], ["vae" if want == "vae" and "vae/config.json" in files else "."]
    elif "unet/config.json" in files and any(f"{name}/config.json" in files for name in _ENCODERS):
        configs = [name for name in _MODEL_CONFIGS if name in files]
        folders = [name for name in _networks(want, _ENCODERS) if f"{name}/config.json" in files]
    else:
        raise ModelError(
            f"{repo} is not an SD 1, SD 2 or SDXL model in diffusers' layout. "
            "If it offers one as a single file, download that and pass it with -m."
        )
    weights = []
    for folder in map(PurePosixPath, folders):
        names = [path.name for path in map(PurePosixPath, files) if path.parent == folder]
        if "config.json" not in names or not (chosen := weight_files(names)):
            raise ModelError(
                f"{repo} has no config.json with .safetensors weights in {folder}/. "
                "Pickled (.bin) weights are not fetched; use another copy of the model."
            )
        configs.append(str(folder / "config.json"))
        weights += [str(folder / name) for name in chosen]
    return list(dict.fromkeys(configs + weights))
