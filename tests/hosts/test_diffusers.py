"""Accelerated pipelines against plain ones."""

import copy
import logging
import pickle
import weakref

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from support import ldm
from support.addons import tiny_controlnet
from support.checkpoints import tiny_pipeline
from support.oracles import seeded_network
from support.running import relative_error

import impasto
from impasto.hosts.diffusers_networks import takeovers

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8))
MASK = Image.fromarray(np.tri(64, dtype=np.uint8) * 255)


def own(name, kind=None, **replaced):
    """A pipeline whose UNet and VAE the test may change."""
    shared = tiny_pipeline(name)
    given = shared.components | {part: copy.deepcopy(getattr(shared, part)) for part in ("unet", "vae")} | replaced
    extra = {"add_watermarker": False} if name == "sdxl" else {"requires_safety_checker": False}
    pipe = (getattr(diffusers, kind) if kind else type(shared))(**given, **extra)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def picture(pipe, prompt="a red circle", **options):
    settings = {"num_inference_steps": 2, "guidance_scale": 2, "output_type": "np"} | options
    return pipe(prompt, generator=torch.Generator().manual_seed(0), **settings).images


@pytest.fixture
def notes(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.name == "impasto"]


INPAINT = {"image": PICTURE, "mask_image": MASK}
JOBS = {
    "text": lambda: (own("sd15"), {"num_images_per_prompt": 2, "width": 72, "height": 56}),
    "lcm": lambda: (own("lcm"), {"guidance_scale": 1.125}),
    "image": lambda: (own("sd21", "StableDiffusionImg2ImgPipeline"), {"image": PICTURE, "guidance_scale": 1}),
    "inpaint": lambda: (
        own("sd15", "StableDiffusionInpaintPipeline", unet=seeded_network("sd15", "unet", in_channels=9)),
        INPAINT,
    ),
    "controlnet": lambda: (
        own("sd15", "StableDiffusionControlNetPipeline", controlnet=tiny_controlnet("sd15")),
        {"image": PICTURE},
    ),
    "xl text": lambda: (own("sdxl"), {"negative_original_size": (32, 48), "negative_target_size": (64, 64)}),
    "xl image": lambda: (own("sdxl", "StableDiffusionXLImg2ImgPipeline"), {"image": PICTURE, "strength": 0.6}),
    "xl inpaint": lambda: (own("sdxl", "StableDiffusionXLInpaintPipeline"), INPAINT),
    "xl controlnet": lambda: (
        own("sdxl", "StableDiffusionXLControlNetPipeline", controlnet=tiny_controlnet("sdxl")),
        {"image": PICTURE},
    ),
}
COMBINED = ("xl image", "xl inpaint", "xl controlnet")  # the family and the task each have a case of their own


@pytest.mark.parametrize("job", [pytest.param(job, marks=[pytest.mark.full] * (job in COMBINED)) for job in JOBS])
def test_pictures_equal_the_plain_pipelines(job, notes):
    pipe, options = JOBS[job]()
    want = picture(pipe, **options)
    assert impasto.accelerate(pipe) is pipe
    assert 0 < relative_error(picture(pipe, **options), want) < 1e-4
    assert takeovers[pipe.unet].adapter.calls == pipe.num_timesteps
    assert takeovers[pipe.vae].offloaded
    assert not notes()


def add_lora(unet, name, **options):
    import peft

    unet.add_adapter(peft.LoraConfig(r=2, lora_alpha=1, target_modules=["to_q", "to_v", "conv1"], **options), name)
    for number, (key, weight) in enumerate(unet.named_parameters()):
        if f".{name}." in key and ".lora_magnitude" not in key:
            weight.data = ldm.noise(*weight.shape, seed=number) * 0.15


@torch.no_grad()
def call(unet, **options):
    return unet(ldm.noise(2, 4, 8, 8), 500, ldm.noise(2, 77, 128), **options).sample


def test_loras_count_once_however_they_are_applied_and_build_nothing(work, notes):
    plain, ours = own("sd15").unet, impasto.accelerate(own("sd15")).unet

    def fuse_and_unload(unet):
        add_lora(unet, "c")
        unet.fuse_lora(lora_scale=0.6)
        unet.unload_lora()

    seen = [call(ours)]
    for change, options in [
        (fuse_and_unload, {}),
        (lambda unet: add_lora(unet, "m"), {"cross_attention_kwargs": {"scale": 0.6}}),
        (lambda unet: None, {"cross_attention_kwargs": {"scale": 0.3}}),
        (lambda unet: (add_lora(unet, "n"), unet.set_adapters(["m", "n"], [0.6, -1])), {}),
        (lambda unet: unet.disable_lora(), {}),
        (lambda unet: (unet.enable_lora(), unet.fuse_lora()), {}),
    ]:
        change(plain), change(ours)
        seen.append(call(ours, **options))
        assert ldm.error(seen[-1], call(plain, **options)) < 1e-4
        assert ldm.error(seen[-1], seen[-2]) > 1e-2
    assert work["bind"] == 1
    assert not notes()


def test_a_callback_that_changes_weights_between_steps_is_followed():
    def halve(pipe, step, timestep, tensors):
        pipe.unet.conv_out.weight.mul_(0.5)
        return tensors

    options = {"callback_on_step_end": halve, "output_type": "latent"}
    assert ldm.error(picture(impasto.accelerate(own("sd15")), **options), picture(own("sd15"), **options)) < 1e-4


def test_another_checkpoint_is_packed_in_place(work):
    ours, other = impasto.accelerate(own("sd15")).unet, seeded_network("sd15", "unet", seed=1)
    call(ours)
    ours.load_state_dict(other.state_dict())
    assert ldm.error(call(ours), call(other)) < 1e-4
    assert work["bind"] == 1


def add_ip_adapters(unet, *tokens):
    """Seeded ones of the plain kind, through diffusers' own loader."""
    width, layers = unet.config.cross_attention_dim, list(unet.attn_processors)
    states = []
    for seed, count in enumerate(tokens):
        projection = {"proj.weight": ldm.noise(count * width, 16, seed=seed), "proj.bias": torch.zeros(count * width)}
        projection |= {"norm.weight": torch.ones(width), "norm.bias": torch.zeros(width)}
        attention = {}
        for number, name in enumerate(name for name in layers if "attn2" in name):
            channels = unet.get_submodule(name.removesuffix(".processor")).inner_dim
            for offset, kind in enumerate("kv"):
                weight = ldm.noise(channels, width, seed=100 * seed + 2 * number + offset) * width**-0.5
                attention[f"{2 * number + 1}.to_{kind}_ip.weight"] = weight
        states.append({"image_proj": projection, "ip_adapter": attention})
    unet._load_ip_adapter_weights(states)


def test_ip_adapters_pag_and_freeu_are_applied_together_and_one_by_one(notes):
    plain, ours = (own("sd15", "StableDiffusionPAGPipeline") for _ in range(2))
    seen, options = [picture(impasto.accelerate(ours), pag_scale=0, output_type="latent")], {"output_type": "latent"}
    embeds = [ldm.noise(2, 1, 16), ldm.noise(2, 2, 16, seed=1)]
    for change, more in [
        (lambda pipe: pipe.enable_freeu(0.9, 0.2, 1.5, 1.6), {"pag_scale": 0}),
        (lambda pipe: add_ip_adapters(pipe.unet, 4, 4), {"ip_adapter_image_embeds": embeds}),
        (lambda pipe: pipe.set_ip_adapter_scale([0.3, {"mid": 1.0}]), {}),
        (lambda pipe: pipe.set_pag_applied_layers(["mid", "down_blocks.0"]), {"pag_scale": 2}),
    ]:
        change(plain), change(ours)
        options |= more
        seen.append(picture(ours, **options))
        assert 0 < ldm.error(seen[-1], picture(plain, **options)) < 1e-4
        assert ldm.error(seen[-1], seen[-2]) > 1e-2
    assert not notes()


@pytest.mark.full
def test_an_ip_adapter_that_was_loaded_first_in_sdxl_and_pag_without_a_negative(notes):
    plain, ours = (own("sdxl", "StableDiffusionXLPAGPipeline") for _ in range(2))
    add_ip_adapters(plain.unet, 4), add_ip_adapters(ours.unet, 4)
    options = {"ip_adapter_image_embeds": [ldm.noise(1, 1, 16)], "guidance_scale": 1, "pag_scale": 2}
    assert 0 < relative_error(picture(impasto.accelerate(ours), **options), picture(plain, **options)) < 1e-4
    for pipe in (plain, ours):
        pipe.unload_ip_adapter()
    assert 0 < relative_error(picture(ours), picture(plain)) < 1e-4
    assert not notes()


class Muted(diffusers.models.attention_processor.AttnProcessor2_0):
    def __call__(self, *given, **more):
        return 0 * super().__call__(*given, **more)


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (lambda unet: unet.set_attn_processor(Muted()), {}, "attention runs through Muted"),
        pytest.param(
            lambda unet: add_lora(unet, "d", use_dora=True),
            {},
            "the adapter d is not a plain LoRA",
            marks=pytest.mark.full,
        ),
        (
            lambda unet: None,
            {"encoder_attention_mask": torch.arange(77).expand(2, -1) < 9},
            "given encoder_attention_mask",
        ),
    ],
)
def test_what_cannot_be_applied_runs_in_diffusers_with_one_note(change, options, reason, notes):
    plain, ours = own("sd15").unet, impasto.accelerate(own("sd15")).unet
    call(ours)
    change(plain), change(ours)
    for _ in range(2):
        assert torch.equal(call(ours, **options), call(plain, **options))
    (note,) = notes()
    assert reason in note
    assert takeovers[ours].adapter.held_bytes == 0


def test_gradients_and_tiling_are_left_to_diffusers(notes):
    pipe, plain, latent = impasto.accelerate(own("sd15")), own("sd15"), ldm.noise(1, 4, 10, 8)
    assert pipe.vae.decode(latent.clone().requires_grad_()).sample.requires_grad
    pipe.vae.enable_tiling(), plain.vae.enable_tiling()
    assert torch.equal(pipe.vae.decode(latent).sample, plain.vae.decode(latent).sample)
    assert [note.partition("because ")[2] for note in notes()] == ["gradients are wanted.", "tiling is on."]


def test_a_vae_that_overflows_float16_still_gives_a_finite_picture(notes):
    pipe = impasto.accelerate(own("sd15"), "f16")
    pipe.vae.decoder.conv_in.weight.mul_(1e5)
    latent = ldm.noise(1, 4, 8, 8)
    got = pipe.vae.decode(latent).sample
    assert ldm.error(got, impasto.restore(pipe).vae.decode(latent).sample) < 2e-2
    assert notes() == ["This VAE overflows float16, so it runs in bf16."]


def test_conversions_wait_until_the_weights_are_used_again_and_restore_undoes_all(work):
    pipe = own("sdxl")
    kinds, want = [type(part) for part in (pipe, pipe.unet, pipe.vae)], picture(pipe)
    picture(impasto.accelerate(impasto.accelerate(pipe)))
    work.clear()
    assert pipe.vae.double().dtype == torch.float64
    assert pipe.vae.quant_conv.weight.dtype == torch.float32
    pipe.vae.float()
    picture(pipe)
    assert not work["pack"]
    assert pipe.vae.double().state_dict()["quant_conv.weight"].dtype == torch.float64
    pipe.vae.float()

    adapter = takeovers[pipe.unet].adapter
    assert impasto.restore(impasto.restore(pipe)) is pipe
    assert adapter.held_bytes == 0
    assert [type(part) for part in (pipe, pipe.unet, pipe.vae)] == kinds
    assert np.array_equal(picture(pipe), want)


def test_a_saved_or_copied_model_is_a_plain_one_and_a_dropped_one_frees_all(tmp_path, caplog):
    caplog.set_level(logging.INFO, "impasto")
    pipe = impasto.accelerate(own("sd15"))
    picture(pipe)
    assert caplog.text.count("64x64, 1 image, up to 75 tokens: no engine is built") == 1
    want = call(tiny_pipeline("sd15").unet)
    pipe.unet.save_pretrained(tmp_path)
    assert torch.equal(call(diffusers.AutoModel.from_pretrained(str(tmp_path))), want)
    for twin in (copy.deepcopy(pipe.unet), pickle.loads(pickle.dumps(pipe.unet))):
        assert type(twin) is diffusers.UNet2DConditionModel
        assert torch.equal(call(twin), want)
    assert type(type(pipe.vae).from_config(pipe.vae.config)) is diffusers.AutoencoderKL
    adapter = weakref.ref(takeovers[pipe.unet].adapter)
    del pipe
    assert adapter() is None


def test_from_pipe_shares_the_accelerated_networks():
    def other(pipe):
        made = diffusers.StableDiffusionImg2ImgPipeline.from_pipe(pipe)
        return picture(made, image=PICTURE, strength=0.6)

    pipe = impasto.accelerate(own("sd15"))
    assert relative_error(other(pipe), other(own("sd15"))) < 1e-4
    assert takeovers[pipe.unet].adapter.calls == 1


@pytest.mark.parametrize("network", [pytest.param("unet", marks=pytest.mark.full), "vae"])
def test_a_network_that_is_put_in_later_is_taken_over(network):
    pipe, new = impasto.accelerate(own("sd15")), seeded_network("sd15", network, seed=1)
    want = picture(own("sd15", **{network: new}))
    picture(pipe)
    setattr(pipe, network, new)
    assert relative_error(picture(pipe), want) < 1e-4
    assert takeovers[new].offloaded


def test_one_that_cannot_be_is_named_once(notes):
    pipe = impasto.accelerate(own("sd15"))
    pipe.unet = seeded_network("sd15", "unet", center_input_sample=True)
    want = picture(own("sd15", unet=pipe.unet))
    assert all(relative_error(picture(pipe), want) < 1e-4 for _ in range(2))
    (note,) = notes()
    assert "center_input_sample = true is not supported" in note


def test_refusals_say_what_to_do():
    with pytest.raises(impasto.ModelError, match="A str has no diffusers UNet"):
        impasto.accelerate("model.safetensors")
    with pytest.raises(impasto.RequestError, match="Unknown precision 'half'"):
        impasto.accelerate(own("sd15"), "half")
    with pytest.raises(impasto.ModelError, match="center_input_sample = true is not supported"):
        impasto.accelerate(own("sd15", unet=seeded_network("sd15", "unet", center_input_sample=True)))
