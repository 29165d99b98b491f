"""What only a card shows: the order of streams, that no step waits, and where the weights are."""

from contextlib import contextmanager

import pytest
import torch
from support import ldm

import impasto
from impasto.hosts.adapter import Adapter
from impasto.hosts.ldm import LdmUNetTakeover

pytestmark = pytest.mark.gpu


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def devices(module):
    return {weight.device.type for weight in module.parameters()}


def test_calls_keep_their_place_in_the_hosts_stream_and_never_wait():
    def call(x, time, context, control):
        def work():
            takeover.refresh(unet, x.device, None)
            return takeover.predict(x, time, context, None, control, x.dtype)

        return takeover.attempt(unet, work)

    oracle, unet, warned = ldm.UNetModel().half().float(), ldm.UNetModel().half().cuda(), []
    takeover = LdmUNetTakeover(Adapter("auto", print, warned.append))
    jobs = [(*ldm.inputs(size=16, seed=seed), ldm.control(size=16, seed=seed)) for seed in range(3)]
    on_card = [
        (x.cuda().half(), time.cuda(), context.cuda().half(), {k: [t.cuda().half() for t in v] for k, v in c.items()})
        for x, time, context, c in jobs
    ]
    torch.cuda.synchronize()
    with torch.inference_mode(), torch.autocast("cuda"), torch.cuda.stream(torch.cuda.Stream()):
        assert call(*on_card[0]) is not None, warned
        with never_waiting():
            results = []
            for x, time, context, control in on_card:
                torch.cuda._sleep(50_000_000)  # so that the inputs are made long after the call is
                results.append(call(x * 1, time, context * 1, control).float())
    torch.cuda.synchronize()
    for got, (*given, control) in zip(results, jobs, strict=True):
        assert ldm.error(got.cpu(), oracle(*given, control=control)) < 5e-3
    assert devices(unet) == {"cpu"}


def test_a_pipeline_matches_with_a_lora_and_keeps_one_copy_on_the_card(caplog):
    import peft
    from support.oracles import seeded_pipeline

    def picture():
        generator = torch.Generator().manual_seed(0)
        return pipe(
            "a red circle", num_inference_steps=3, guidance_scale=2, generator=generator, output_type="pt"
        ).images

    pipe = impasto.accelerate(seeded_pipeline("sdxl", device="cuda", dtype=torch.float16))
    bare = picture()
    assert devices(pipe.unet) == devices(pipe.vae) == {"cpu"}
    assert pipe.unet.device.type == pipe.vae.device.type == "cuda"
    pipe.unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v", "conv1"], init_lora_weights=False))
    got = picture()

    sizes = {"text_embeds": ldm.noise(2, 96).cuda().half(), "time_ids": torch.full((2, 6), 64.0).cuda().half()}
    given = (ldm.noise(2, 4, 8, 8).cuda().half(), torch.tensor(500.0).cuda(), ldm.noise(2, 77, 192).cuda().half())
    with torch.no_grad():
        pipe.unet(*given, added_cond_kwargs=sizes)
        with never_waiting():
            pipe.unet(*given, added_cond_kwargs=sizes)
    assert not [record for record in caplog.records if "own" in record.getMessage()]

    impasto.restore(pipe)
    assert devices(pipe.unet) == devices(pipe.vae) == {"cuda"}
    want = picture()
    assert ldm.error(got.float(), want.float()) < min(2e-2, ldm.error(bare.float(), want.float()) / 2)


@pytest.mark.parametrize(("name", "rounded"), [("z-image", "int8"), ("flux2", "fp8")])
@torch.no_grad()
def test_a_transformer_matches_with_a_lora_and_keeps_one_copy_on_the_card(name, rounded, caplog):
    import diffusers
    import peft
    from support import transformers

    def call(seed):
        channels, width = (32, 96) if name == "flux2" else (16, 48)
        given = (each.cuda().bfloat16() for each in (ldm.noise(2, channels, 8, 12), ldm.noise(2, 9, width, seed=seed)))
        output = pipe.transformer(**transformers.diffusers_inputs(name, *given, None, 500.0)).sample
        return transformers.velocity(name, output, 8, 12).float()

    pipe = diffusers.DiffusionPipeline()
    pipe.transformer = transformers.seeded_transformer(name, device="cuda", dtype=torch.bfloat16)
    pipe.transformer.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    wanted = [call(seed) for seed in (0, 0, 1)]
    impasto.accelerate(pipe)
    for seed, want in zip((0, 0, 1), wanted, strict=True):
        assert ldm.error(call(seed), want) < 3e-2
    assert devices(pipe.transformer) == {"cpu"}

    usual = call(0)
    impasto.accelerate(pipe, rounded)
    assert 0 < ldm.error(call(0), usual) < 0.1
    assert devices(pipe.transformer) == {"cpu"}
    assert not [record for record in caplog.records if "own" in record.getMessage()]
