import hashlib
import unicodedata

import pytest

from impasto.checkpoints.model_folder import ModelFolder
from impasto.errors import ModelError, RequestError

FILES = [
    "Stable-diffusion/anime/Mix v2.5.safetensors",
    "Stable-diffusion/a/twin.ckpt",
    "Stable-diffusion/b/twin.ckpt",
    "diffusion_models/z_image.gguf",
    "text_encoders/t5xxl-Q8_0.gguf",
    "clip/clip_l.safetensors",
    "VAE/" + unicodedata.normalize("NFD", "café.vae.pt"),
    "RealESRGAN/RealESRGAN_x4plus.pth",
    "ControlNet/canny/diffusion_pytorch_model.safetensors",
    "ControlNet/canny/config.json",
    "../outside.safetensors",
]


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in FILES:
        (path := tmp_path / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(name.encode())
    return ModelFolder.open("models")


@pytest.mark.parametrize(
    ("kind", "name", "place"),
    [
        ("checkpoint", "Mix v2.5", FILES[0]),
        ("checkpoint", "anime_Mix v2.5", FILES[0]),
        ("checkpoint", "anime\\mix v2.5.safetensors [0123456789]", FILES[0]),
        ("checkpoint", "b/twin", FILES[2]),
        ("checkpoint", "z_image.gguf", FILES[3]),
        ("text encoder", "t5xxl-q8_0", FILES[4]),
        ("text encoder", "clip_l", FILES[5]),
        ("VAE", "café.vae.pt", FILES[6]),
        ("upscaler", "R-ESRGAN 4x+", FILES[7]),
        ("ControlNet", "canny", "ControlNet/canny"),
    ],
)
def test_a_name_is_found_as_each_program_spells_it(models, kind, name, place):
    assert models.locate(kind, name) == models.recorded(kind, name, None) == models.root / place


def test_paths_and_hub_ids_pass_and_other_names_are_explained(models):
    for given in ("outside.safetensors", "owner/name", None):
        assert models.locate("checkpoint", given) == given
    with pytest.raises(ModelError, match=r"no text encoder called 'clip_g.*which has 'clip_l\.safetensors' and 1 more"):
        models.locate("text encoder", "clip_g.safetensors")
    with pytest.raises(RequestError, match=r"could be a/twin\.ckpt or b/twin\.ckpt"):
        models.locate("checkpoint", "twin")
    with pytest.raises(RequestError, match="no folder absent"):
        ModelFolder.open("absent")


def test_a_recorded_hash_outranks_the_name(models):
    digest = hashlib.sha256(FILES[2].encode()).hexdigest()[:10]
    for name in ("twin", "Mix v2.5", "renamed since", ""):
        assert models.recorded("checkpoint", name, digest) == models.root / FILES[2]
    assert models.recorded("checkpoint", "Mix v2.5", "0" * 10) == models.root / FILES[0]


def test_a_recorded_name_is_never_a_path_or_a_hub_id(models, tmp_path):
    for name in ("outside.safetensors", "../../outside", str(tmp_path / "outside.safetensors"), "owner/name"):
        assert models.recorded("checkpoint", name, None) is None


def test_the_folder_is_found_from_a_checkpoint_in_it(models):
    for checkpoint in (FILES[0], FILES[3]):
        assert (
            ModelFolder().or_around(f"models/{checkpoint}").locate("text encoder", "clip_l") == models.root / FILES[5]
        )
    assert ModelFolder().or_around("outside.safetensors").entries("VAE") == []
