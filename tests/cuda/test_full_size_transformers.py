"""The published transformers at 1024x1024, against diffusers in float32. Run with -s to see the errors."""

import copy
import gc
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from support import full_size_transformers as full
from support.pipelines import PROMPT, Watch, assert_same_picture, difference, exact_float32, expected
from support.running import LIMITS, random_inputs, relative_error, run_graph
from support.transformer_loras import low_rank
from support.transformers import own_names, save

from impasto.cli.main import main
from impasto.families.base import DENOISER
from impasto.models.qwen_vae import ODD_ROWS, odd_rows
from impasto.pipeline.devices import DeviceOptions, open_backend
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.pipeline import Pipeline

pytestmark = pytest.mark.gpu

SIZE = {"width": full.SIDE, "height": full.SIDE}
GUIDANCE_SCALES = {"z-image": 0, "flux2-klein-4b": 1, "flux1": 3.5}  # diffusers' words for each model's default
CALLS = [(name, False) for name in full.MODELS]
CALLS += [(name, True) for name in ("qwen-image-2.1", "flux3-klein", "qwen-image")]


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


@pytest.mark.parametrize(("name", "edits"), CALLS, ids=[name + "-edit" * edits for name, edits in CALLS])
def test_one_call(name, edits):
    call, backend = full.transformer_call(name, edits=edits), open_backend(full.DEVICE)
    want, theirs = (
        call.by_diffusers(full.filled(full.empty_transformer(name, edits=edits), dtype))
        for dtype in (torch.float32, torch.bfloat16)
    )
    release()
    tensors, errors = full.transformer_tensors(name), {"diffusers in bf16": relative_error(theirs, want)}
    for precision in ("bf16",) if edits or DENOISER in call.architecture.overflows_f16 else ("bf16", "f16"):
        errors[precision] = relative_error(call.by_impasto(backend, tensors, precision), want)
        release()
    print(f"{name}{' with a reference' * edits}:", ", ".join(f"{key} {error:.1e}" for key, error in errors.items()))
    assert not backend.take_notes()
    assert errors["bf16"] < max(LIMITS["bf16"], errors["diffusers in bf16"])
    assert errors.get("f16", 0) < LIMITS["f16"]


@pytest.mark.parametrize("name", ["qwen-image", "qwen-image-2.1"])
def test_a_qwen_vae(name):
    architecture, oracle, backend = full.architecture(name), full.vae(name), open_backend(full.DEVICE)
    graph = architecture.decoder(cells := full.SIDE // architecture.vae.scale, cells)
    inputs = random_inputs(graph) | {value.name: odd_rows(value) for value in graph.inputs if value.name == ODD_ROWS}
    (got,) = run_graph(backend, graph, full.vae_tensors(name), inputs, "bf16").values()
    with exact_float32():
        latent = torch.from_numpy(inputs["latent"]).to(full.DEVICE).permute(0, 3, 1, 2)[:, :, None]
        want = copy.deepcopy(oracle).to(full.DEVICE).decode(latent).sample[:, :, 0].permute(0, 2, 3, 1).cpu()
    print(f"{name}'s decoder: {(error := relative_error(got.clip(-1, 1), want)):.1e}")
    assert not backend.take_notes()
    assert error < LIMITS["bf16"]


def with_lora(transformer, path):
    """Writes a LoRA of every layer in the blocks, and has the transformer add it to those layers' results."""
    layers = {name: layer for name, layer in transformer.named_modules() if isinstance(layer, torch.nn.Linear)}
    shapes = {name: (layer.out_features, layer.in_features) for name, layer in layers.items() if "blocks" in name}
    lora = {key: tensor.bfloat16() for key, tensor in low_rank(shapes, "transformer.{}".format).items()}
    for name in shapes:
        down, up = (lora[f"transformer.{name}.lora_{half}.weight"].to(full.DEVICE).float() for half in "AB")
        layers[name].register_forward_hook(lambda _, given, out, down=down, up=up: out + given[0] @ down.T @ up.T)
    return save(lora, path)


def test_a_lora_is_merged_and_taken_out(tmp_path):
    name, settings = "flux2-klein-4b", {"steps": 2, "seed": 7, "rng": "cpu", **SIZE}
    oracle = full.oracle_pipeline(name)
    lora = with_lora(oracle.transformer, tmp_path / "lora.safetensors")
    want = expected(oracle, cfg_scale=1, **SIZE)
    del oracle
    release()
    setup = ModelOnDevice.open(Model.of(full.checkpoint(name, tmp_path)), DeviceOptions(full.DEVICE))
    with Pipeline(setup, None) as pipe:
        before, got, after = (
            np.stack(pipe.generate(PROMPT, loras=loras, **settings).images) for loras in ({}, {lora: 1}, {})
        )
    assert_same_picture(got, want, "bf16")
    assert difference(before, want) > 5 * difference(got, want)
    assert np.array_equal(before, after)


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
