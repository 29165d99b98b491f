"""Listings of real files, written as sparse files of zeros."""

import json
import math
import re
import shutil

import pytest
from support.addons import SMALL_CONTROLNETS, empty_controlnet
from support.checkpoints import read_layout, read_map, write_layout
from support.oracles import empty_network, network_names
from support.roles import encoders_of, networks_of
from support.shared import shared_file

from impasto.checkpoints.loading import open_checkpoint, open_controlnet, open_tiny_vae, open_upscaler, open_vae
from impasto.errors import ModelError
from impasto.families.common.clip import checked_clip, clip_names
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.families.sd.validate import checked_unet
from impasto.families.training import Training
from impasto.models.config import OPENCLIP_G, TinyVaeConfig, UpscalerConfig
from impasto.reports.describe import describe
from impasto.tensors.files.readers import open_file

UNET = "model.diffusion_model."
SDXL = Training(latent_scale=0.13025, native_size=1024, zero_empty_negative=True)


@pytest.fixture
def write(tmp_path):
    def write(layout, stem="model", metadata=None):
        layout = read_layout(layout) if isinstance(layout, str) else layout
        return write_layout(tmp_path / f"{stem}.safetensors", layout, metadata=metadata)

    yield write
    shutil.rmtree(tmp_path)  # not every file system keeps them sparse


def layout_of(module):
    return {key: ("F16", tuple(tensor.shape)) for key, tensor in module.state_dict().items()}


@pytest.mark.parametrize(
    ("layout", "architecture", "names", "parameters", "training"),
    [
        ("sd15", "sd15", "unet-sd15-sd21", 859_520_964, Training()),
        ("sd15-full-ema", "sd15", "unet-sd15-sd21", 859_520_964, Training()),
        ("sd15-no-text-model-prefix", "sd15", "unet-sd15-sd21", 859_520_964, Training()),
        ("sd21", "sd21", "unet-sd15-sd21", 865_910_724, Training()),
        ("sd-turbo", "sd21", "unet-sd15-sd21", 865_910_724, Training(distillation="turbo")),
        ("sdxl-base", "sdxl", "unet-sdxl", 2_567_463_684, SDXL),
    ],
)
def test_single_files(write, layout, architecture, names, parameters, training):
    path = write(layout)
    checkpoint = open_checkpoint(path)
    assert (checkpoint.architecture, checkpoint.training) == (ARCHITECTURES[architecture], training)
    for tensors, prefix, modules in (
        (checkpoint.tensors["unet"], UNET, names),
        (checkpoint.tensors["vae"], "first_stage_model.", "vae"),
    ):
        got = {t.key.removeprefix(prefix).rpartition(".")[0]: name.rpartition(".")[0] for name, t in tensors.items()}
        assert got == read_map(modules)
    report = json.loads(json.dumps(describe(path)))
    assert report["networks"]["unet"]["parameters"] == parameters
    assert report["networks"]["vae"]["parameters"] == 83_653_863
    assert not any(key.startswith((UNET, "first_stage_model.")) for key in report["ignored"])


def keys_of(*networks):
    return {tensor.key for tensors in networks for tensor in tensors.values() if hasattr(tensor, "key")}


def used_by_checkpoint(path):
    checkpoint = open_checkpoint(path)
    return keys_of(*networks_of(checkpoint))


def used_in_folder(check, config, rename=dict):
    return lambda path: keys_of(check(config, rename(open_file(path).tensors)).tensors)


# By a pattern of the listing's name: the keys that opening it uses. Other tests take the rest of the listings.
OPENERS = {
    "(sd|ssd).*": used_by_checkpoint,
    ".*vae.*": lambda path: keys_of(open_vae(path).tensors),
    ".*controlnet-sd15": lambda path: keys_of(open_controlnet(path, ARCHITECTURES["sd15"]).tensors),
    ".*controlnet-sdxl.*": lambda path: keys_of(open_controlnet(path, ARCHITECTURES["sdxl"]).tensors),
    "taesd-decoder": lambda path: keys_of(open_tiny_vae(path).tensors),
    "taesd-encoder": lambda path: keys_of(open_tiny_vae(path, "encoder").tensors),
    "taesd-diffusers": lambda path: keys_of(open_tiny_vae(path).tensors, open_tiny_vae(path, "encoder").tensors),
    "esrgan-.*": lambda path: keys_of(open_upscaler(path).tensors),
    "diffusers-sd15-unet": used_in_folder(checked_unet, ARCHITECTURES["sd15"].unet),
    "diffusers-sdxl-unet": used_in_folder(checked_unet, ARCHITECTURES["sdxl"].unet),
    "diffusers-clip-l": used_in_folder(checked_clip, ARCHITECTURES["sd15"].text_encoders[0], clip_names),
    "diffusers-clip-g": used_in_folder(checked_clip, OPENCLIP_G, clip_names),
}
TESTED_ELSEWHERE = ("gguf-", "lora-", "embedding-")
OF_TRANSFORMERS = "anima|chroma|clip-l-comfy|flux|krea|qwen|sd35|t5|z-image"
OF_UNSUPPORTED_NETWORKS = "controlnet-flux"
KNOWINGLY_IGNORED = (
    r"model_ema\..*",
    r"(.*alphas_cumprod.*|betas|posterior_.*|logvar|denoiser\.sigmas)",  # the schedule, which is worked out afresh
    r".*\.(position_ids|logit_scale)",
)
UNRUN_IN_SD2 = r".*\.model\.(transformer\.resblocks\.23\..*|text_projection)"


def test_every_tensor_of_every_listing_is_used_or_knowingly_ignored(write):
    names = [path.stem for path in shared_file("layouts").glob("*.tsv") if not path.name.startswith(TESTED_ELSEWHERE)]
    names = [name for name in names if not re.search(OF_TRANSFORMERS, name)]
    assert len(names) >= len(OPENERS)
    for name in names:
        (opener,) = (opener for pattern, opener in OPENERS.items() if re.fullmatch(pattern, name))
        ignored = "|".join([*KNOWINGLY_IGNORED, *([UNRUN_IN_SD2] if name.startswith(("sd2", "sd-turbo")) else [])])
        layout = read_layout(name)
        assert opener(write(layout)) == {key for key in layout if not re.fullmatch(ignored, key)}, name


@pytest.mark.parametrize(
    ("layout", "name", "design", "training"),
    [
        ("sd15-inpaint", "sd15-inpaint", "inpainting", Training()),
        ("sd2-inpaint", "sd2-inpaint", "inpainting", Training()),
        ("sdxl-base", "sdxl-inpaint", "inpainting", SDXL),
        ("sdxl-refiner", "sdxl-refiner", "refiner", Training(latent_scale=0.13025, native_size=1024)),
    ],
)
def test_inpainting_models_and_the_refiner_as_files_and_as_folders(write, tmp_path, layout, name, design, training):
    layout = read_layout(layout)
    if design == "inpainting":
        layout[f"{UNET}input_blocks.0.0.weight"] = ("F16", (320, 9, 3, 3))
    file = open_checkpoint(write(layout))
    shutil.copytree(shared_file("configs", name), tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for network in network_names(name):
        write(layout_of(empty_network(name, network, full=True)), f"{network}/model")
    folder = open_checkpoint(tmp_path)
    assert (file.architecture, file.training, file.notes) == (folder.architecture, training, ())
    assert (folder.training, describe(tmp_path)["design"]) == (training, design)


@pytest.mark.parametrize(("name", "layout"), [("sd15", "controlnet-sd15"), ("sdxl", "controlnet-sdxl-ldm")])
def test_controlnets_are_the_same_in_every_layout(write, tmp_path, name, layout):
    model, listed = ARCHITECTURES[name], read_layout(layout)
    shutil.copyfile(shared_file("configs", f"controlnet-{name}", "config.json"), tmp_path / "config.json")
    write(f"diffusers-controlnet-{name}", "diffusion_pytorch_model")
    want = open_controlnet(tmp_path, model)
    assert [level.heads for level in want.config.encoder.levels] == [level.heads for level in model.unet.levels]
    assert (describe(tmp_path)["kind"], describe(tmp_path)["family"]) == ("controlnet", model.family)
    bare = {key.removeprefix("control_model."): entry for key, entry in listed.items()}
    for variant in (listed, bare, listed | read_layout("sd15")):
        got = open_controlnet(write(variant), model)
        assert (got.config, got.tensors.keys()) == (want.config, want.tensors.keys())


@pytest.mark.parametrize("size", SMALL_CONTROLNETS)
def test_the_small_controlnets_of_sdxl(write, size):
    layout = layout_of(empty_controlnet("sdxl", full=True, **SMALL_CONTROLNETS[size]))
    assert (
        open_controlnet(write(layout), open_checkpoint(write("ssd-1b", "ssd")).architecture).tensors.keys()
        == layout.keys()
    )


@pytest.mark.parametrize(
    ("layout", "model", "message"),
    [
        ("controlnet-sd15", "sdxl-base", "it is for SD 1, and the model is SDXL"),
        ("controlnet-sd15", "sd21", "it is for SD 1, and the model is SD 2"),
        ("diffusers-controlnet-sdxl", "sd15", "it is for SDXL, and the model is SD 1"),
        ("controlnet-sdxl-ldm", "sdxl-refiner", "it is for SDXL, and the model is the SDXL refiner"),
    ],
)
def test_a_controlnet_for_another_architecture_is_named(write, layout, model, message):
    architecture = open_checkpoint(write(model)).architecture
    with pytest.raises(ModelError, match=f"^control.safetensors: .*{message}"):
        open_controlnet(write(layout, "control"), architecture)


def test_the_configs_of_taesd_and_the_upscalers(write):
    assert open_tiny_vae(write("taesd-decoder")).config == TinyVaeConfig(64, (3, 3, 3, 1))
    assert open_tiny_vae(write("taesd-diffusers"), "encoder").config == TinyVaeConfig(64, (1, 3, 3, 3))
    assert describe(write("taesd-diffusers"))["design"] == "decoder and encoder"
    for layout in ("esrgan-old", "esrgan-realesrgan", "esrgan-rrdb-trunk"):
        assert open_upscaler(write(layout)).config == UpscalerConfig(4, 64, 23, growth=32)
    assert describe(write("esrgan-compact"))["design"] == "4x compact, 16 blocks"


def test_ssd_1b(write):
    checkpoint = open_checkpoint(write("ssd-1b"))
    want = layout_of(empty_network("ssd-1b", "unet", full=True))
    assert {name: ("F16", tensor.shape) for name, tensor in checkpoint.tensors["unet"].items()} == want
    assert encoders_of(checkpoint)[1]["text_projection.weight"].is_contiguous


@pytest.mark.parametrize(
    ("layout", "dropped", "architecture"),
    [
        ("sd21", ("resblocks.23.", "text_projection", "logit_scale"), "sd21"),
        ("sdxl-base", ("encoder.layers.11.", "final_layer_norm", "position_ids"), "sdxl"),
    ],
)
def test_text_layers_that_are_never_run_may_be_absent(write, layout, dropped, architecture):
    kept = {key: entry for key, entry in read_layout(layout).items() if not any(part in key for part in dropped)}
    assert open_checkpoint(write(kept)).architecture == ARCHITECTURES[architecture]


@pytest.mark.parametrize(
    ("stem", "metadata", "distillation", "size", "guessed"),
    [
        ("sd_xl_turbo_1.0_fp16", {}, "turbo", 512, True),
        ("dreamshaperXL_v21TurboDPMSDE", {}, "turbo", 1024, True),
        ("someMix_v5LCM", {}, "lcm", 1024, True),
        ("turbocharged_welcome", {}, None, 1024, False),
        ("m", {"modelspec.architecture": "sdxl-turbo-v1", "modelspec.resolution": "512x512"}, "turbo", 512, False),
        ("m", {"modelspec.resolution": "0x99999"}, None, 1024, False),
    ],
)
def test_few_step_models(write, stem, metadata, distillation, size, guessed):
    checkpoint = open_checkpoint(write("sdxl-base", stem, metadata))
    assert (checkpoint.training.distillation, checkpoint.training.native_size) == (distillation, size)
    assert any("from the file name" in note for note in checkpoint.notes) == guessed


@pytest.mark.parametrize(
    ("pattern", "kind", "message"),
    [
        ("lora-*", "lora", "is a LoRA"),
        ("*controlnet-*", "controlnet", "is a ControlNet"),
        ("*vae*", "vae", "is a VAE. Pass it with --vae"),
        ("embedding-*", "embedding", "is an embedding"),
        ("esrgan-*", "upscaler", "is an upscaler"),
        ("taesd-*", "tiny vae", "TAESD"),
        ("diffusers-clip-*", "text encoder", "is a text encoder"),
    ],
)
def test_what_is_not_a_usable_model_is_named(write, pattern, kind, message):
    listings = sorted(shared_file("layouts").glob(f"{pattern}.tsv"))
    listings = [listing for listing in listings if not re.search(OF_UNSUPPORTED_NETWORKS, listing.stem)]
    assert listings
    for listing in listings:
        layout = read_layout(listing.stem)
        path = write(layout)
        with pytest.raises(ModelError, match=message) as caught:
            open_checkpoint(path)
        report = describe(path)
        assert (report["kind"], report["usable"], report["notes"]) == (kind, False, [str(caught.value)])
        assert bool(report["design"]) == (kind != "controlnet")
        assert report["networks"][kind]["parameters"] == sum(math.prod(shape) for _, shape in layout.values())


@pytest.mark.parametrize("listing", ["diffusers-sd15-unet", "diffusers-sdxl-unet"])
def test_a_lone_unet_is_told_what_it_lacks(write, listing):
    path = write(layout := read_layout(listing))
    with pytest.raises(ModelError, match="lacks its text encoder") as caught:
        open_checkpoint(path)
    report = describe(path)
    assert (report["kind"], report["design"], report["notes"][0]) == ("checkpoint", None, str(caught.value))
    assert "no VAE" in report["notes"][-1]
    assert report["networks"]["unet"]["parameters"] == sum(math.prod(shape) for _, shape in layout.values())


@pytest.mark.parametrize("layout", ["vae-ldm", "diffusers-vae", "diffusers-vae-old-attention-names", "sd15-inpaint"])
def test_vaes(write, layout):
    vae = open_vae(write(layout))
    assert vae.config == ARCHITECTURES["sd15"].vae
    assert vae.tensors.keys() == read_layout("diffusers-vae").keys()


@pytest.mark.parametrize(
    ("configs", "name", "architecture", "training"),
    [
        ("sd15", "sd15", "sd15", Training()),
        ("sd21-base", "sd21", "sd21", Training()),
        ("sd21-v", "sd21", "sd21", Training(prediction="v", native_size=768)),
        ("sdxl-base", "sdxl", "sdxl", SDXL),
        ("sdxl-turbo", "sdxl", "sdxl", Training(**vars(SDXL) | {"native_size": 512, "distillation": "turbo"})),
        ("lcm-dreamshaper-v7", "lcm", None, Training(native_size=768, distillation="lcm")),
        ("sd15", "bk-sdm", None, Training()),
    ],
)
def test_published_folders(write, tmp_path, configs, name, architecture, training):
    shutil.copytree(shared_file("configs", configs), tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    if name == "bk-sdm":
        shutil.copyfile(shared_file("configs", "bk-sdm-tiny", "unet", "config.json"), tmp_path / "unet" / "config.json")
    listed = name in ("sd15", "sdxl")
    unet = read_layout(f"diffusers-{name}-unet") if listed else layout_of(empty_network(name, "unet", full=True))
    write(unet, "unet/diffusion_pytorch_model")
    write("diffusers-vae-old-attention-names", "vae/diffusion_pytorch_model")
    text = layout_of(empty_network(name, "text_encoder", full=True)) if name == "sd21" else "diffusers-clip-l"
    write(text, "text_encoder/model")
    if name == "sdxl":
        write("diffusers-clip-g", "text_encoder_2/model")
    checkpoint = open_checkpoint(tmp_path)
    assert (checkpoint.training, checkpoint.tensors["unet"].keys(), checkpoint.notes) == (training, unet.keys(), ())
    assert architecture is None or checkpoint.architecture == ARCHITECTURES[architecture]


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ("vae-ft-mse", "is a VAE"),
        ("controlnet-sd15", "ControlNetModel"),
    ],
)
def test_published_folders_that_are_refused(configs, message):
    with pytest.raises(ModelError, match=f"(:| is| holds) .*{message}|{configs} {message}"):
        open_checkpoint(shared_file("configs", configs))
