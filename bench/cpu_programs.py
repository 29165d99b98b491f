"""The programs that cpu_speed.py times. Each one's `load` returns a function that runs once and gives its seconds."""

import queue
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import cpu_files

Timed = Callable[[], float]


@dataclass(frozen=True)
class Work:
    """A step of the denoiser, guided unless it is klein's, or a VAE decode."""

    model: str
    network: str
    size: int
    threads: int
    cache: Path

    @property
    def is_klein(self) -> bool:
        return self.model in (cpu_files.KLEIN, cpu_files.CUT_KLEIN)


class Program(Protocol):
    def load(self, work: Work) -> Timed: ...


@dataclass(frozen=True)
class Impasto:
    precision: str = "f32"
    conv: str = "auto"
    home: Path | None = None  # a state folder that holds one engine
    type: Any = None

    def load(self, work: Work) -> Timed:
        from impasto.engines.store import EngineStore
        from impasto.engines.tuned_kernels import KernelChoices
        from impasto.pipeline.devices import DeviceOptions
        from impasto.pipeline.model import Model, ModelOnDevice
        from impasto.pipeline.stages import DenoiserCall, DenoiserStage, VaeStage
        from impasto.reports.op_times import repeatable_call

        options = DeviceOptions("cpu", self.precision, work.threads, self.conv, self.type)
        setup = ModelOnDevice.open(Model.named(cpu_files.checkpoint(work.cache, work.model)), options)
        choices, cells = KernelChoices(), work.size // 8
        if self.home:
            [engine], _ = EngineStore(self.home / "engines").usable(setup.target)
            choices = engine.choices
        if work.network == "unet":
            call = DenoiserCall(cpu_files.KLEIN_TEXT_TOKENS if work.is_klein else 77, not work.is_klein, choices)
            stage = DenoiserStage(setup.model.architecture, setup.precision, 1, cells, cells, (call,))
        else:
            stage = VaeStage(setup.model.architecture, setup.precision, cells, cells, choices=choices)
        return _timed(repeatable_call(setup.executor(), stage))


@dataclass(frozen=True)
class Diffusers:
    channels_last: bool = True

    def load(self, work: Work) -> Timed:
        import torch

        torch.set_num_threads(work.threads)
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        network = cpu_files.torch_network(work.model, work.network).to(memory_format=layout)
        inputs = [torch.from_numpy(x) for x in cpu_files.network_inputs(work.model, work.network, work.size)]
        return _timed(torch.inference_mode()(lambda: network(*inputs)))


@dataclass(frozen=True)
class OpenVino:
    precision: str = "f32"
    compressed: bool = False  # the weights on disk; they are widened as the model is compiled

    def load(self, work: Work) -> Timed:
        import openvino

        inputs, core = cpu_files.network_inputs(work.model, work.network, work.size), openvino.Core()
        model = core.read_model(
            cpu_files.openvino_model(work.cache, work.model, work.network, compressed=self.compressed)
        )
        model.reshape({index: list(x.shape) for index, x in enumerate(inputs)})
        hints = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": work.threads}
        hints["INFERENCE_PRECISION_HINT"] = self.precision
        request = core.compile_model(model, "CPU", hints).create_infer_request()
        return _timed(lambda: request.infer(inputs, share_inputs=True, share_outputs=True))


@dataclass(frozen=True)
class StableDiffusionCpp:
    """stable-diffusion.cpp runs only whole jobs, so its progress reports time a step and its log a decode."""

    weights: str = "default"
    flash_attention: bool = True
    direct: bool = False

    def load(self, work: Work) -> Timed:
        import stable_diffusion_cpp as library

        if work.is_klein:
            parts = map(str, cpu_files.klein_files(work.cache, work.model))
            paths = dict(zip(("diffusion_model_path", "llm_path", "vae_path"), parts, strict=True))
        else:
            paths = {"model_path": str(cpu_files.checkpoint(work.cache, work.model))}
        model = library.StableDiffusion(
            **paths,
            n_threads=work.threads,
            wtype=self.weights,
            vae_decode_only=True,
            flash_attn=self.flash_attention,
            diffusion_conv_direct=self.direct,
            vae_conv_direct=self.direct,
            verbose=False,
        )

        usual = {"sample_method": "euler", "cfg_scale": 1.0 if work.is_klein else 7.0}
        [trial] = model.generate_image("a cat", width=64, height=64, sample_steps=1, **usual)
        if all(darkest == lightest for darkest, lightest in trial.getextrema()):
            raise RuntimeError(f"stable-diffusion.cpp draws a flat picture. Delete the checkpoint in {work.cache}.")

        def generate(**settings: Any) -> None:
            model.generate_image("a cat", width=work.size, height=work.size, **usual, **settings)

        return _paused_steps(generate) if work.network == "unet" else _logged_decode(generate)


@dataclass(frozen=True)
class HalfThreads:
    program: Program

    def load(self, work: Work) -> Timed:
        return self.program.load(replace(work, threads=max(1, work.threads // 2)))


def _timed(call: Callable[[], object]) -> Timed:
    def run() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return run


def _paused_steps(generate: Callable[..., None]) -> Timed:
    """Starts one long job, and holds it in its progress callback between steps."""
    reached: queue.Queue[int] = queue.Queue()
    resume, steps = threading.Semaphore(0), 100

    def progress(step: int, total: int, seconds: float) -> None:
        if total == steps:
            reached.put(step)
            resume.acquire()

    threading.Thread(target=lambda: generate(sample_steps=steps, progress_callback=progress), daemon=True).start()
    assert reached.get() == 0
    return _timed(lambda: (resume.release(), reached.get()))


def _logged_decode(generate: Callable[..., None]) -> Timed:
    import stable_diffusion_cpp as library

    lines: list[bytes] = []
    listener = library.sd_log_callback(lambda level, text, data: lines.append(text))

    def run() -> float:
        lines.clear()
        library.sd_set_log_callback(listener, None)
        generate(sigmas="1.0")  # one noise level makes no step, so the noise itself is decoded
        [seconds] = re.findall(rb"latent 1 decoded, taking ([\d.]+)s", b"".join(lines))
        return float(seconds)

    return run
