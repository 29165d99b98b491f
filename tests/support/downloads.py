"""The trained networks that tests take from the model hub. As a program, it fetches them all ahead of the tests."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download

_VAE = ["config.json", "diffusion_pytorch_model.safetensors"]
_LANGUAGE_MODEL = ["config.json", "model.safetensors", "tokenizer*.json"]
FILES = {
    "google-t5/t5-small": _LANGUAGE_MODEL,
    "HuggingFaceTB/SmolLM2-135M-Instruct": _LANGUAGE_MODEL,
    "stabilityai/sd-vae-ft-mse": _VAE,
    "stabilityai/sdxl-vae": _VAE,
}


class NotDownloadedError(Exception):
    pass


def downloaded(repository):
    """The folder of a repository in FILES, in the hub's cache."""
    files = FILES[repository]
    try:
        return Path(snapshot_download(repository, allow_patterns=files))
    except Exception as error:  # each version of the client has its own HTTP library, with its own errors
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise NotDownloadedError(f"{repository} cannot be downloaded: {cause}") from error


if __name__ == "__main__":
    for name in FILES:
        with suppress(NotDownloadedError):  # its tests skip, and say why
            downloaded(name)
