"""The published transformers at 1024x1024, against diffusers in float32. Run with -s to see the errors."""

import gc
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from support import full_size_transformers as full
from support.pipelines import PROMPT, Watch, assert_same_picture, expected
from support.running import LIMITS, relative_error
from support.transformers import own_names, save

from impasto.cli.main import main
from impasto.pipeline.devices import DeviceOptions, open_backend
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.pipeline import Pipeline

pytestmark = pytest.mark.gpu

SIZE = {"width": full.SIDE, "height": full.SIDE}
GUIDANCE_SCALES = {"z-image": 0, "flux2-klein-4b": 1, "flux1": 3.5}  # diffusers' words for each model's default


@pytest.fixture(autouse=True)
def _empty_card():
    yield
    release()


def release():
    gc.collect()
    torch.cuda.empty_cache()


def by_diffusers(name):
    picture = expected(full.oracle_pipeline(name), cfg_scale=GUIDANCE_SCALES[name], **SIZE)
    release()
    return picture


def build(model):
    assert main(["build", str(model), "--device", full.DEVICE, "--profile", f"name=native,size={full.SIDE}"]) == 0


@pytest.mark.parametrize("name", full.MODELS)
def test_one_call(name):
    call, backend = full.transformer_call(name), open_backend(full.DEVICE)
    want, theirs = (
        call.by_diffusers(full.filled(full.empty_transformer(name), dtype)) for dtype in (torch.float32, torch.bfloat16)
    )
    release()
    tensors, errors = full.transformer_tensors(name), {}
    for precision in ("bf16", "f16"):
        errors[precision] = relative_error(call.by_impasto(backend, tensors, precision), want)
        release()
    their_error = relative_error(theirs, want)
    print(f"{name}: {errors['bf16']:.1e} in bfloat16 (diffusers {their_error:.1e}), {errors['f16']:.1e} in float16")
    assert not backend.take_notes()
    assert errors["bf16"] < max(LIMITS["bf16"], their_error)
    assert errors["f16"] < LIMITS["f16"]


@pytest.mark.parametrize("name", ["z-image", "flux1"])
def test_a_job_with_an_engine(name, tmp_path):
    want = by_diffusers(name)
    build(name)
    setup = ModelOnDevice.open(Model.of(full.checkpoint(name, tmp_path)), DeviceOptions(full.DEVICE))
    with Pipeline(setup, None) as pipe:
        watch, result = Watch(pipe), pipe.generate(PROMPT, steps=2, cfg_scale=1, seed=7, rng="cpu", **SIZE)
        assert result.passes[0].engine == "native"
        assert "measure" not in watch.calls
        assert not [note for note in result.notes if note.startswith("Kernel")]
        assert_same_picture(np.stack(result.images), want, pipe.precision)


def test_a_job_from_comfyuis_files_on_the_command_line(tmp_path, capsys, request):
    name, models = "flux2-klein-4b", tmp_path / "models"
    request.addfinalizer(lambda: shutil.rmtree(models))  # gigabytes, which pytest would keep
    want, model = by_diffusers(name), models / "diffusion_models" / "flux-2-klein-4b.safetensors"
    save(full.vae(name).state_dict(), models / "vae" / "flux2-vae.safetensors")
    for path, module in (
        (model, full.empty_transformer(name)),
        (models / "text_encoders" / "qwen_3_4b.safetensors", *full.empty_encoders(name)),
    ):
        state = {key: tensor.resident for key, tensor in full.drawn_tensors(module).items()}
        state = own_names(name, state) if path == model else {f"model.{key}": each for key, each in state.items()}
        path.parent.mkdir()
        save_file(state, path)
    del state
    release()

    build(model)
    capsys.readouterr()
    settings = [
        "--steps",
        "2",
        "--seed",
        "7",
        "--rng",
        "cpu",
        "--device",
        full.DEVICE,
        "-W",
        str(full.SIDE),
        "-H",
        str(full.SIDE),
    ]
    assert main(["generate", PROMPT, "-m", str(model), "-o", str(tmp_path / "fox.png"), "--json", *settings]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["passes"][0]["engine"] == "native"
    assert not [note for note in report["notes"] if note.startswith("Kernel")]
    assert_same_picture(np.asarray(Image.open(tmp_path / "fox.png"))[None], want, "bf16")
