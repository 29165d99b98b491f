"""The published files of Chroma, SD 3.5, FLUX 3 klein and Anima, by their headers, and the refused families."""

import re
from inspect import signature

import diffusers
import pytest
import torch
from support.checkpoints import read_layout, write_layout
from support.layouts import layout_file

from impasto import ModelError
from impasto.checkpoints.loading import open_checkpoint
from impasto.cli.main import main
from impasto.families.base import DenoiserShape
from impasto.families.registry import published
from impasto.graph.passes.hoist import hoist
from impasto.graph.values import Rate

_SD35_PARTS = {"clip-l-comfy": "clip_l", "diffusers-clip-g": "clip_g", "t5xxl-fp8-scaled": "t5xxl"}
_PARTS = {
    "chroma": {"t5xxl": "t5xxl", "vae-flux1": "ae"},
    "sd35-large": _SD35_PARTS | {"vae-flux1": "sd3_vae"},
    "sd35-medium": _SD35_PARTS,
    "flux3-klein": {"qwen3-vl-4b": "qwen3vl_4b", "qwen3-4b": "qwen_3_4b", "vae-flux2": "flux2-vae"},
    "anima": {"qwen3-0.6b": "qwen_3_06b_base", "vae-qwen-image": "qwen_image_vae"},
}
_LAYOUTS = {"chroma": "chroma", "sd35-large": "sd35-large", "diffusers-sd35-large": "sd35-large"}
_LAYOUTS |= {"sd35-medium": "sd35-medium", "anima": "anima", "diffusers-flux3-klein": "flux3-klein"}
_LAYOUTS |= {f"flux3-klein{kind}": "flux3-klein" for kind in ("", "-int8-convrot", "-nvfp4")}


def installed(layout, parts, models):
    for part, stem in parts.items():
        layout_file(part, models / ("vae" if "vae" in part else "text_encoders"), stem)
    return layout_file(layout, models / "diffusion_models")


@pytest.mark.parametrize(("layout", "name"), _LAYOUTS.items())
def test_every_published_layout_is_recognised_and_converts_to_the_makers_names(layout, name, tmp_path):
    model = open_checkpoint(installed(layout, _PARTS[name], tmp_path))
    usual, _ = published()[name]
    assert (model.architecture.key, model.architecture.vae) == (name, usual.vae)
    assert model.architecture.encoders() == usual.encoders()
    alone = {role: tensors if role == "unet" else {} for role, tensors in model.tensors.items()}
    entries = model.architecture.single_file(alone, model.training, gguf=False).entries
    own = {key: shape for key, (_, shape) in read_layout(name).items() if not key.startswith("first_stage_model.")}
    bare = {key.removeprefix("model.diffusion_model.").removeprefix("net."): shape for key, shape in own.items()}
    assert {entry.key: entry.shape for entry in entries} == bare


@pytest.mark.parametrize(("layout", "twin"), [("diffusers-sd35-large", "ae"), ("chroma", "sd3.5_vae")])
def test_sd3s_vae_and_flux1s_are_never_taken_for_each_other(layout, twin, tmp_path):
    denoiser = installed(layout, {"vae-flux1": twin}, tmp_path)
    nameless = layout_file("vae-flux1", tmp_path / "vae", "diffusion_pytorch_model")
    with pytest.raises(ModelError, match="lacks its VAE"):
        open_checkpoint(denoiser, need_text=False)
    whole = [layout_file("sd35-medium", tmp_path, "flux-like")] if layout == "chroma" else []
    for wrong in (nameless.with_stem(twin), *whole):
        with pytest.raises(ModelError, match=r"has the shapes of .* but other latents"):
            open_checkpoint(denoiser, vae=wrong, need_text=False)
    assert open_checkpoint(denoiser, vae=nameless, need_text=False).tensors["vae"]


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("WanTransformer3DModel", "Wan"),
        ("HunyuanVideoTransformer3DModel", "HunyuanVideo"),
        ("Lumina2Transformer2DModel", "Lumina 2"),
        ("HiDreamImageTransformer2DModel", "HiDream"),
        ("PixArtTransformer2DModel", "PixArt"),
        ("SanaTransformer2DModel", "Sana"),
        ("Flux2Transformer2DModel", "FLUX.2 dev"),
        *(
            pytest.param(kind, family, marks=pytest.mark.full)
            for kind, family in {
                "LTXVideoTransformer3DModel": "LTX-Video",
                "AuraFlowTransformer2DModel": "AuraFlow",
                "CosmosTransformer3DModel": "Cosmos",
                "MochiTransformer3DModel": "Mochi",
                "CogVideoXTransformer3DModel": "CogVideoX",
                "SD3Transformer2DModel": "SD 3.0",
            }.items()
        ),
    ],
)
def test_inspect_names_a_family_that_is_not_supported(kind, family, tmp_path, capsys):
    model = getattr(diffusers, kind)
    usual = {"num_layers": 1, "num_single_layers": 1, "patch_size": 2, "caption_channels": [8, 8]}
    sizes = usual if family == "HiDream" else {"num_layers": 1} if "num_layers" in signature(model).parameters else {}
    with torch.device("meta"):
        layout = {key: ("BF16", tuple(each.shape)) for key, each in model(**sizes).state_dict().items()}
    main(["inspect", str(write_layout(tmp_path / "model.safetensors", layout))])
    said = " ".join("".join(capsys.readouterr()).split())
    assert family in said and "not supported" in said and "damaged" not in said


@pytest.mark.parametrize(
    ("name", "once"), [("flux3-klein", r"txt_in|cond_in|early\."), ("anima", r"llm_adapter|cross_attn.[kv]")]
)
def test_what_does_not_depend_on_the_step_is_done_once(name, once):
    architecture, _ = published()[name][0].as_variant("base")
    graphs = hoist(architecture.denoiser(DenoiserShape(1, 8, 8, 80, paired=True, references=(4,))))
    slow, fast = ({w.names[0] for w in graphs[rate].weights} for rate in (Rate.PROMPT, Rate.STEP))
    assert slow and not [each for each in fast if re.search(once, each) and not each.startswith("early.image.")]
