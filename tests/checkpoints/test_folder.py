"""Tiny diffusers folders."""

import inspect
import json
import random
import shutil

import diffusers
import numpy as np
import pytest
import torch
from support.caps import capped
from support.checkpoints import tiny_folder, tiny_pipeline

from impasto.checkpoints import loading
from impasto.checkpoints.loading import open_checkpoint
from impasto.errors import ModelError
from impasto.families.common.folders import weight_files
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.vae import vae_config
from impasto.families.sd import configs
from impasto.families.training import Training
from impasto.reports.describe import describe

UNET, VAE, TEXT = "unet/config.json", "vae/config.json", "text_encoder/config.json"
SCHEDULER = "scheduler/scheduler_config.json"


def linked_copy(source, target):
    """Configs are copied, so that a test can edit them; the weights are only linked."""

    def copy(old, new):
        return target.joinpath(new).hardlink_to(old) if old.endswith(".safetensors") else shutil.copyfile(old, new)

    return shutil.copytree(source, target, copy_function=copy, ignore=shutil.ignore_patterns("tokenizer.json"))


@pytest.fixture
def folder(tmp_path):
    return linked_copy(tiny_folder("sd15"), tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_shards_and_variants(folder, variant):
    unet = tiny_pipeline("sd15").unet
    shutil.rmtree(folder / "unet")
    unet.save_pretrained(folder / "unet", variant=variant, max_shard_size="5MB")
    shards = sorted(folder.glob("unet/*.safetensors"))
    assert len(shards) > 2
    tensors = open_checkpoint(folder).tensors["unet"]
    assert all(np.array_equal(tensors[name].read(), want) for name, want in unet.state_dict().items())
    shards[1].unlink()
    with pytest.raises(ModelError, match="lacks some shards"):
        open_checkpoint(folder)


def test_the_best_whole_variant_is_chosen():
    plain, half, other = "model.safetensors", "model.fp16.safetensors", "model.non_ema.safetensors"
    old_shards = ["model-00001-of-00002.fp16.safetensors", "model-00002-of-00002.fp16.safetensors"]
    assert weight_files([plain, other, half, "pytorch_model.bin"]) == [half]
    assert weight_files([plain, *old_shards]) == old_shards
    assert weight_files([plain, old_shards[0]]) == [plain]
    assert weight_files([other]) == []
    assert weight_files([old_shards[0], "model.fp16-00001-of-00002.safetensors"]) == []
    pickled = ["pytorch_model.fp16.bin", "pytorch_model.bin", "optimizer.bin"]
    assert weight_files([*pickled, plain]) == [plain]
    assert weight_files([*pickled, old_shards[0]]) == pickled[:1]


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_pickled_weights_are_read_and_never_run(folder, monkeypatch):
    monkeypatch.chdir(folder)
    pipeline, want = tiny_pipeline("sd15"), open_checkpoint(tiny_folder("sd15"))
    for path in folder.rglob("*.safetensors"):
        path.unlink()
    pipeline.unet.save_pretrained(folder / "unet", safe_serialization=False, variant="fp16", max_shard_size="5MB")
    pipeline.vae.save_pretrained(folder / "vae", safe_serialization=False)
    text = {**pipeline.text_encoder.state_dict(), "position_ids": torch.arange(77).expand(1, -1), "trap": Trap()}
    torch.save(text, folder / "text_encoder" / "pytorch_model.bin")
    shards = sorted(folder.glob("unet/*.bin"))
    assert len(shards) > 2 and not list(folder.rglob("*.safetensors"))

    got = open_checkpoint(folder)
    assert got.architecture == want.architecture
    for role, tensors in want.tensors.items():
        assert all(np.array_equal(got.tensors[role][name].read(), tensor.read()) for name, tensor in tensors.items())
    assert describe(folder / "vae")["kind"] == "vae"
    assert not (folder / "sprung").exists()
    shards[1].unlink()
    with pytest.raises(ModelError, match="lacks some shards"):
        open_checkpoint(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_saved_by_windows_tools(folder, encoding):
    before = open_checkpoint(folder)
    for path in folder.rglob("*.json"):
        path.write_text(path.read_text(), encoding=encoding)
    after = open_checkpoint(folder / "model_index.json")
    assert (after.architecture, after.training, after.name) == (before.architecture, before.training, "model")


def test_training_comes_from_the_configs(folder):
    schedule = {"beta_schedule": "linear", "beta_start": 0.001, "beta_end": 0.02}
    edit(folder / SCHEDULER, prediction_type="v_prediction", rescale_betas_zero_snr=True, **schedule)
    edit(folder / SCHEDULER, num_train_timesteps=500, _class_name="LCMScheduler")
    edit(folder / VAE, scaling_factor=0.5)
    edit(folder / UNET, sample_size=[24, 24])
    edit(folder / "tokenizer" / "tokenizer_config.json", pad_token={"content": "!"})
    checkpoint = open_checkpoint(folder)
    assert checkpoint.training == Training(
        "v", True, **schedule, train_steps=500, latent_scale=0.5, native_size=192, distillation="lcm"
    )
    assert checkpoint.architecture.text_encoders[0].pad_token == 0
    assert open_checkpoint(folder, prediction="eps").training.prediction == "eps"


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        (UNET, "act_fn", "mish"),
        (UNET, "only_cross_attention", [False, True, False]),
        (UNET, "down_block_types", ["AttnDownBlock2D"] * 3),
        (UNET, "mid_block_type", "UNetMidBlock2DSimpleCrossAttn"),
        (UNET, "cross_attention_dim", [128, 64, 128]),
        (UNET, "addition_embed_type", "text"),
        (UNET, "flip_sin_to_cos", False),
        (UNET, "layers_per_block", 10**9),
        (UNET, "transformer_layers_per_block", 65),
        (VAE, "use_quant_conv", False),
        (VAE, "latents_mean", [0.1] * 4),
        (VAE, "_class_name", "AutoencoderTiny"),
        (TEXT, "hidden_act", "relu"),
        (TEXT, "vocab_size", 1000),
        (SCHEDULER, "prediction_type", "velocity"),
        (SCHEDULER, "trained_betas", [0.1, 0.2]),
        (SCHEDULER, "beta_end", 1.5),
        (SCHEDULER, "_class_name", "EDMDPMSolverMultistepScheduler"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(folder, file, key, value):
    edit(folder / file, **{key: value})
    with pytest.raises(ModelError, match=f"json: {key} = .* is not supported"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("network", "read", "harmless"),
    [
        (
            diffusers.UNet2DConditionModel,
            configs.unet_config,
            "sample_size dropout use_linear_projection upcast_attention addition_embed_type_num_heads",
        ),
        (diffusers.AutoencoderKL, vae_config, "sample_size scaling_factor force_upcast"),
    ],
)
def test_every_option_of_diffusers_is_read_or_known_to_be_harmless(network, read, harmless):
    asked = set()

    class Watched(dict):
        def get(self, key, default=None):
            asked.add(key)
            return super().get(key, default)

    settings = JsonConfig(tiny_folder("sdxl") / (UNET if read is configs.unet_config else VAE))
    settings.values = Watched(settings.values)
    read(settings)
    assert set(inspect.signature(network.__init__).parameters) - asked == {"self", *harmless.split()}


def test_mutated_configs_open_or_give_a_model_error(tmp_path):
    folder = linked_copy(tiny_folder("sdxl"), tmp_path / "model")
    junk = [None, True, False, 0, 1, 2, 3, -1, 7.5, 10**30, float("nan"), "", "x", [], {}, [1], [0] * 3, [[]] * 3, [{}]]
    paths, draw, outcomes = [*sorted(folder.rglob("*.json")), *[folder / UNET] * 8], random.Random(0), set()
    with capped(range(300)) as cases:
        for _ in cases:
            path = draw.choice(paths)
            original = path.read_text()
            edit(path, **{draw.choice(sorted(json.loads(original))): draw.choice(junk)})
            try:
                outcomes.add(bool(open_checkpoint(folder)))
            except ModelError:
                outcomes.add(False)
            path.write_text(original)
    assert outcomes == {True, False}


def test_what_is_assumed_or_left_out_is_noted(folder):
    shutil.rmtree(folder / "scheduler")
    edit(folder / UNET, mid_block_type=None)
    unused, schedule = open_checkpoint(folder).notes
    assert "not used, such as 'mid_block." in unused
    assert "no scheduler config" in schedule


def no_weights(folder):
    (folder / "unet" / "diffusion_pytorch_model.safetensors").unlink()


def another_family(folder):
    (folder / "unet").rename(folder / "transformer")
    edit(folder / "model_index.json", _class_name="FluxPipeline")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (no_weights, "has no .safetensors or .bin weights"),
        (another_family, "is a FluxPipeline"),
        (lambda folder: shutil.rmtree(folder / "vae"), "has no VAE. Pass one with --vae"),
        (lambda folder: shutil.rmtree(folder / "text_encoder"), "config.json is missing"),
        (lambda folder: (folder / UNET).write_text("{,"), "not valid JSON"),
        (lambda folder: (folder / UNET).write_text("[]"), "not valid JSON"),
        (lambda folder: (folder / UNET).write_text("[" * 500_000), "not valid JSON"),
        (lambda folder: (folder / UNET).write_text(" " * (2 << 20)), "larger than the limit"),
        (lambda folder: edit(folder / UNET, layers_per_block=2), "UNet lacks"),
        (lambda folder: edit(folder / UNET, attention_head_dim=7), "do not divide into 7 heads"),
        (lambda folder: edit(folder / UNET, cross_attention_dim=64), "prompts 64 wide"),
    ],
)
def test_what_is_wrong_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(ModelError, match=message):
        open_checkpoint(folder)


def test_a_folder_that_is_not_the_model(folder):
    with pytest.raises(ModelError, match="holds one UNet2DConditionModel"):
        open_checkpoint(folder / "unet")
    with pytest.raises(ModelError, match="not a diffusers folder"):
        open_checkpoint(folder.parent)
    model, vae = describe(folder), describe(folder / "vae")
    assert (vae["kind"], vae["usable"], vae.keys()) == ("vae", False, model.keys())
    count = tiny_pipeline("sd15").vae.num_parameters()
    assert vae["networks"]["vae"] == model["networks"]["vae"] == {"parameters": count, "types": {"F32": count}}


def test_no_model_means_the_demo(folder, monkeypatch):
    monkeypatch.setattr(loading, "DEMO_FOLDER", folder)
    checkpoint = open_checkpoint(None)
    assert (checkpoint.name, checkpoint.path) == ("demo", folder)
    assert "toy" in checkpoint.notes[0] and "-m" in checkpoint.notes[0]
