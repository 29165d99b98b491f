"""An SDXL step with IP-Adapter, and with PAG, beside compiled, graphed diffusers: python bench/gpu_adapters.py

Both sides run whole jobs at 1024x1024 with the same seeded weights, and the time between their steps is compared.
With --rehearse it runs small networks on the CPU, uncompiled, and only checks that both sides draw the same picture.
"""

import statistics
import sys
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import diffusers
import numpy as np
import torch
import torch._inductor.config
from diffusers.models.attention_processor import Attention, AttnProcessor2_0, FusedAttnProcessor2_0
from gpu_models import PROMPT, checkpoint, diffusers_pipeline
from gpu_peer import Graphed
from gpu_timing import step_milliseconds
from support.adapters import image_encoder_file, ip_adapter_state, scratch_file, with_ip_adapters
from support.checkpoints import tiny_file, tiny_pipeline
from support.pipelines import blots, recast

from impasto import IPAdapter, Pipeline
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.model import Model, ModelOnDevice

ROUNDS, STEPS, PICTURE = 5, 20, blots(64, 64)
SIZE = {"width": 1024, "height": 1024}


def peer_milliseconds(job) -> float:
    times = []

    def note(pipe, step, timestep, state):
        if step in (1, STEPS + 1):
            torch.cuda.synchronize()
            times.append(time.perf_counter())
        return state

    job(num_inference_steps=STEPS + 2, callback_on_step_end=note, output_type="latent")
    return 1e3 * (times[1] - times[0]) / STEPS


def cases(plain):
    """Each case's diffusers pipeline and its keywords, and Impasto's keywords."""
    torch.save(ip_adapter_state(plain.unet, "plus"), path := scratch_file("ip-adapter.bin"))
    ours = {"ip_adapter": IPAdapter(path, PICTURE), "image_encoder": image_encoder_file()}
    yield "ip-adapter", with_ip_adapters(plain, "plus"), {"ip_adapter_image": PICTURE}, ours
    yield "pag", recast(plain, diffusers.StableDiffusionXLPAGPipeline), {"pag_scale": 3}, {"pag_scale": 3}


def fuse(peer) -> None:
    """Fuse q, k and v in the plain layers. diffusers' own method would drop the other layers' processors."""
    if hasattr(peer, "pag_applied_layers"):  # the pipeline only sets them during a job, and the graph is captured after
        peer._set_pag_attn_processor(peer.pag_applied_layers, True)
    for name, module in peer.unet.named_modules():
        if (
            "transformer_blocks" in name
            and isinstance(module, Attention)
            and type(module.processor) is AttnProcessor2_0
        ):
            module.fuse_projections()
            module.set_processor(FusedAttnProcessor2_0())


def rehearse() -> None:
    with Pipeline.load(tiny_file("sdxl"), device="cpu") as pipe:
        for name, peer, theirs, ours in cases(tiny_pipeline("sdxl")):
            fuse(peer)
            size, generator = {"width": 64, "height": 64}, torch.Generator().manual_seed(1)
            [want] = peer(PROMPT, num_inference_steps=2, guidance_scale=7, generator=generator, **size, **theirs).images
            [got] = pipe.generate(PROMPT, steps=2, seed=1, rng="cpu", **size, **ours).images
            print(f"{name:12} differs by {np.abs(np.asarray(got, float) - np.asarray(want)).mean():.3f} of 255")


def main() -> None:
    torch._inductor.config.conv_1x1_as_mm = torch.backends.cudnn.benchmark = True
    pipe = Pipeline(ModelOnDevice.open(Model.of(checkpoint("sdxl")), DeviceOptions("cuda", "f16")), None)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, float16, median of {ROUNDS} rounds")
    for name, peer, theirs, ours in cases(diffusers_pipeline("sdxl")):
        peer.to("cuda", torch.float16)
        fuse(peer)
        peer.unet.forward = graphed = Graphed(peer.unet)
        job = partial(peer, PROMPT, guidance_scale=7, **SIZE, **theirs)
        job(num_inference_steps=1, output_type="latent")
        graphed.capture()
        timers = (
            partial(peer_milliseconds, job),
            partial(step_milliseconds, partial(pipe.generate, PROMPT, **SIZE, **ours), STEPS),
        )
        rounds = [[timer() for timer in timers] for _ in range(1 + ROUNDS)][1:]
        slow, fast = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:12} compiled diffusers {slow:7.2f} ms, Impasto {fast:7.2f} ms: {slow / fast:.3f}x", flush=True)


if __name__ == "__main__":
    rehearse() if "--rehearse" in sys.argv else main()
