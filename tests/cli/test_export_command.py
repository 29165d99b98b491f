import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support.loras import write_lora
from support.onnx_models import session, unet_error
from support.roles import encoders_of
from support.running import LIMITS

from impasto.checkpoints.loading import open_checkpoint
from impasto.checkpoints.lora.apply import LoraUse, apply_loras
from impasto.export import folder, writing
from impasto.families.sd.architecture import Sd1, Sd2, Sdxl
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.layout import text_stages
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.request import Request
from impasto.pipeline.settings import settle


def names(path="out"):
    return sorted(file.name for file in Path(path).iterdir())


def test_the_demo_is_exported_without_torch(impasto):
    code = "import sys; from impasto.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "export", "--format", "onnx", "-o", "out"], check=True)
    assert names() == ["text_encoder.onnx", "unet.onnx", "vae_decoder.onnx", "vae_encoder.onnx"]


def test_a_lora_is_merged_at_its_strength(impasto):
    demo = open_checkpoint(None)
    lora = write_lora(Path("ink.safetensors"), demo.architecture)
    words = ("export", "-o", "out", "--network", "unet", "--control-inputs", "--lora", "ink.safetensors:2:0.5")
    (model,) = impasto.json(*words, "--prediction", "eps")["models"]
    assert model["files"] == [str(Path("out/unet.onnx").absolute())]
    assert model["inputs"]["residual_2"] == ["batch", 64, "height_over_2", "width_over_2"]
    exported = session(model["files"][0])
    facts = {"prediction": "eps", "latent_scale": str(demo.training.latent_scale)}
    assert exported.get_modelmeta().custom_metadata_map == facts
    merged, _ = apply_loras(demo, [LoraUse(lora, 0.5, 0.5)])
    right, wrong = (
        unet_error(exported, demo.architecture, c.tensors["unet"], 1, 7, 6, 77, control=True) for c in (merged, demo)
    )
    assert right < LIMITS["f32"] < wrong / 10


def test_sdxl_keeps_its_vae_in_float32(impasto, monkeypatch):
    demo = open_checkpoint(None)
    architecture = Sdxl(demo.architecture.vae, demo.architecture.unet, demo.architecture.text_encoders * 2)
    sdxl = replace(demo, architecture=architecture, tensors={**demo.tensors, "text encoder 2": encoders_of(demo)[0]})
    monkeypatch.setattr("impasto.checkpoints.loading.open_checkpoint", lambda *model, **options: sdxl)
    report = impasto.json("export", "-o", "out", "--precision", "FP16", "--network", "VAE", "--network", "text")
    assert "overflows float16" in report["notes"][-1]
    assert {name: session(Path("out", name)).get_outputs()[0].type for name in names()} == {
        "text_encoder.onnx": "tensor(float16)",
        "text_encoder_2.onnx": "tensor(float16)",
        "vae_decoder.onnx": "tensor(float)",
        "vae_encoder.onnx": "tensor(float)",
    }


@pytest.mark.parametrize("family", [Sd1, Sd2, Sdxl])
def test_clip_skip_leaves_out_the_layers_that_generate_does(family):
    demo = open_checkpoint(None)
    checkpoint = replace(demo, architecture=family(**vars(demo.architecture)))
    setup = ModelOnDevice.open(Model.of(checkpoint), DeviceOptions("reference"))
    for clip_skip in (1, 2, 3):
        (part,) = folder.parts_of(checkpoint, ["text"], "f32", clip_skip=clip_skip)
        settings = settle(Request(clip_skip=clip_skip), Model.of(checkpoint))
        (stage,) = text_stages(setup, settings.clip_skip, [77])
        assert sum(name.endswith("mlp.fc1.weight") for name in part.draft.weights) == stage.encoder.layers


def test_an_export_is_replaced_whole_or_not_at_all(impasto, monkeypatch):
    words = ("export", "-o", "out", "--network", "vae")
    with monkeypatch.context() as patch:
        patch.setattr(writing, "MAX_INLINE_BYTES", 0)
        impasto(*words)
    before = {name: Path("out", name).read_bytes() for name in names()}
    assert len(before) == 4

    def interrupted(path, *rest):
        writing.write_model(path, *rest)
        if "encoder" in path.name:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(folder, "write_model", interrupted)
        assert impasto.run(*words, "--precision", "f16").status == 130
    assert {name: Path("out", name).read_bytes() for name in names()} == before
    impasto(*words)
    assert names() == ["vae_decoder.onnx", "vae_encoder.onnx"]


def test_a_model_of_the_users_own_is_kept(impasto):
    Path("unet.onnx").write_bytes(b"mine")
    assert "Impasto did not write it" in impasto.refused("export", "-o", ".", "--network", "unet")
    assert "is a file" in impasto.refused("export", "-o", "unet.onnx", "--network", "text")
    assert (names("."), Path("unet.onnx").read_bytes()) == (["unet.onnx"], b"mine")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--format", "coreml"], "Unknown format 'coreml'"),
        (["--precision", "fp8"], "Choose from: f32, f16, bf16"),
        (["--network", "clip"], "Choose from: unet, vae, text"),
        (["--network", "vae", "--control-inputs"], "Add --network unet"),
        (["--clip-skip", "99"], "this model takes 1 to"),
        (["--lora", "absent.safetensors"], "absent.safetensors"),
        (["--lora", "ink.safetensors:nan"], "not a number"),
    ],
)
def test_refusals(impasto, words, message):
    assert message in impasto.refused("export", "-o", "out", *words)
    assert not Path("out").exists()
