"""Accelerated pipelines of the transformer families against plain ones."""

import copy

import diffusers
import gguf
import numpy as np
import pytest
import torch
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from PIL import Image
from support import ldm, more_transformers, qwen_families, transformers
from support.running import relative_error

import impasto
from impasto.hosts.diffusers_networks import takeovers

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 96, 3), np.uint8))
full = pytest.mark.full


def own(name):
    """A pipeline whose transformer and VAE the test may change."""
    maker = qwen_families if name.startswith(("qwen", "krea")) else transformers
    pipe = copy.copy(
        (more_transformers if name.startswith(("chroma", "sd35", "flux3", "anima")) else maker).small_pipeline(name)
    )
    vars(pipe).update({part: copy.deepcopy(getattr(pipe, part)) for part in ("transformer", "vae")})
    return pipe


def picture(pipe, prompt="a red circle", **options):
    settings = {"num_inference_steps": 2, "width": 96, "height": 64, "output_type": "np"} | options
    settings["generator"] = torch.Generator().manual_seed(0)
    prompt = copy.copy(prompt)  # Z-Image's pipeline rewrites a list in place
    if isinstance(pipe, diffusers.ModularPipeline):
        return pipe(prompt=prompt, output="images", **settings)
    return pipe(prompt=prompt, **settings).images


@pytest.fixture
def handed_back(caplog):
    return lambda: [record.getMessage() for record in caplog.records if "own transformer" in record.getMessage()]


SHORT = {"max_sequence_length": 24}
UNEQUAL = {"prompt": ["a red circle", "a blue square " * 12]}
JOBS = [
    ("z-image", UNEQUAL | {"guidance_scale": 3}),
    ("flux2", SHORT | {"image": [PICTURE, PICTURE.rotate(90, expand=True)], "guidance_scale": 1}),
    pytest.param("flux2", SHORT | {"guidance_scale": 3}, marks=full),
    pytest.param(
        "flux1", SHORT | {"num_images_per_prompt": 2, "negative_prompt": "x", "true_cfg_scale": 2}, marks=full
    ),
    pytest.param("flux1-schnell", SHORT, marks=full),
    pytest.param("flux1-kontext", SHORT | {"image": PICTURE, "max_area": 96 * 64, "_auto_resize": False}, marks=full),
    pytest.param("flux1-fill", SHORT | {"image": PICTURE, "mask_image": PICTURE.convert("L")}, marks=full),
    pytest.param("flux1-canny", SHORT | {"control_image": PICTURE}, marks=full),
    pytest.param("flux3", {}, marks=full),
    pytest.param("flux3-base", {"image": PICTURE}, marks=full),
    pytest.param("anima", {}, marks=full),
    pytest.param("chroma", SHORT, marks=full),
    pytest.param("sd35", SHORT, marks=full),
    pytest.param("krea2-raw", SHORT | UNEQUAL, marks=full),
    pytest.param("qwen-image", UNEQUAL | {"negative_prompt": ["x", "y"], "width": 80}, marks=full),
    pytest.param("qwen-image-2.1", {}, marks=full),
]


@pytest.mark.parametrize(("name", "options"), JOBS)
def test_pictures_equal_the_plain_pipelines(name, options, handed_back):
    want = picture(pipe := own(name), **options)
    got = picture(impasto.accelerate(pipe), **options)
    assert not handed_back()
    assert 0 < relative_error(got, want) < 2e-4
    assert takeovers[pipe.transformer].adapter.calls >= 2


def accelerated(module):
    pipe = diffusers.DiffusionPipeline()
    pipe.transformer = module
    return impasto.accelerate(pipe).transformer


@torch.no_grad()
def call(module, name="flux2", seed=0, **options):
    channels, width = (32, 96) if name == "flux2" else (16, 48)
    given = ldm.noise(2, channels, 4, 6), ldm.noise(2, 5, width, seed=seed), ldm.noise(2, 64)
    return module(**transformers.diffusers_inputs(name, *given, 700.0) | options).sample


@full
@pytest.mark.parametrize("name", ["qwen-image-edit", "qwen-image-edit-2511"])
@torch.no_grad()
def test_references_that_are_given_by_their_shapes(name, handed_back):
    plain, shapes = own(name).transformer, [[(1, 3, 2), (1, 2, 5), (1, 1, 1)]]
    given = {"encoder_hidden_states": ldm.noise(1, 5, 128), "timestep": torch.tensor([0.7]), "img_shapes": shapes}
    got, want = (each(ldm.noise(1, 17, 64), **given).sample for each in (accelerated(copy.deepcopy(plain)), plain))
    assert got.shape == want.shape
    assert 0 < ldm.error(got[:, :6], want[:, :6]) < 1e-4


def add_lora(module):
    import peft

    module.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_qkv_mlp_proj", "linear_in"]))
    for number, (key, weight) in enumerate(module.named_parameters()):
        if ".lora_" in key:
            weight.data = ldm.noise(*weight.shape, seed=number) * 0.15


def test_a_lora_on_stacked_layers_counts_once_and_a_new_prompt_is_noticed(work, handed_back):
    plain = transformers.seeded_transformer("flux2")
    ours = accelerated(copy.deepcopy(plain))
    seen = [call(ours)]
    add_lora(plain), add_lora(ours)
    for options in ({}, {"seed": 1}, {"seed": 1, "joint_attention_kwargs": {"scale": 0.3}}):
        seen.append(call(ours, **options))
        assert ldm.error(seen[-1], call(plain, **options)) < 1e-4
        assert ldm.error(seen[-1], seen[-2]) > 1e-2
    assert work["bind"] == 1
    assert not handed_back()


def in_gguf(module):
    for name, layer in list(module.named_modules()):
        if isinstance(layer, torch.nn.Linear) and "blocks" in name:
            kind = gguf.GGMLQuantizationType.Q8_0 if "attn" in name else gguf.GGMLQuantizationType.Q4_0
            new = GGUFLinear(layer.in_features, layer.out_features, compute_dtype=torch.float32)
            new.weight = GGUFParameter(torch.from_numpy(gguf.quantize(layer.weight.numpy(), kind)), quant_type=kind)
            module.set_submodule(name, new)


def in_fp8(module):
    module.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


@pytest.mark.parametrize("quantise", [in_gguf, in_fp8])
def test_quantised_weights_run_with_a_lora_and_are_as_they_were_afterwards(quantise, handed_back):
    plain, ours, floats = (transformers.seeded_transformer("flux2") for _ in range(3))
    quantise(plain), quantise(ours)
    types = [weight.dtype for weight in ours.parameters()]
    # diffusers widens GGUF through float16.
    assert ldm.error(call(accelerated(ours)), call(plain)) < 2e-3 < ldm.error(call(floats), call(plain)) / 5
    assert takeovers[ours].adapter.held_bytes < 0.75 * sum(weight.nbytes for weight in floats.parameters())
    takeovers[ours].reload(ours)
    assert [weight.dtype for weight in ours.parameters()] == types
    if quantise is in_gguf:
        add_lora(plain), add_lora(ours)
        assert ldm.error(call(ours), call(plain)) < 2e-3
    assert not handed_back()


def test_what_cannot_be_applied_runs_in_diffusers_with_the_reason(handed_back):
    plain = transformers.seeded_transformer("flux1")
    ours, residuals = accelerated(copy.deepcopy(plain)), [ldm.noise(2, 6, 64)]
    moved = diffusers.FluxPipeline._prepare_latent_image_ids(2, 2, 3, "cpu", torch.float32) * 2
    for options in ({"controlnet_block_samples": residuals}, {"img_ids": moved}):
        assert torch.equal(call(ours, "flux1", **options), call(plain, "flux1", **options))
    assert [note.partition("because ")[2] for note in handed_back()] == [
        "it was given controlnet_block_samples.",
        "its tokens are not in their usual places.",
    ]


def test_refusals_name_the_cause():
    with pytest.raises(impasto.ModelError, match=r"does not know this kind of model \(DiTTransformer2DModel\)"):
        accelerated(diffusers.DiTTransformer2DModel(1, 8, num_layers=1))


def test_8_bit_attention_reaches_the_plan_or_is_refused(monkeypatch, caplog, handed_back):
    pipe = impasto.accelerate(own("flux2"), attention="8bit")
    picture(pipe, **SHORT, num_inference_steps=1, guidance_scale=1)
    assert "cpu has no 8-bit attention" in handed_back()[0]

    asked = []
    monkeypatch.setattr("impasto.backends.cpu.backend.CpuBackend.byte_types", ("fp8",))
    monkeypatch.setattr("impasto.graph.passes.round_attention", lambda graph, _: asked.append(graph) or graph)
    with caplog.at_level("INFO", "impasto"):
        picture(impasto.accelerate(pipe, "bf16", "8bit"), **SHORT, num_inference_steps=1, guidance_scale=1)
    assert asked and "attention is not rounded to 8 bits here" in caplog.text
