"""Runs the UNet and the VAE on a host's tensors. On a card a UNet call only queues work: it never waits for any."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from impasto.engines.choices import KernelChoices
from impasto.engines.choosing import Choice, Shape, choose
from impasto.graph.tensors import Tensors
from impasto.hosts.tensors import UnsupportedError, as_torch, version
from impasto.models.clip import CHUNK_LENGTH
from impasto.models.config import ARCHITECTURES, Architecture
from impasto.models.unet import gain_name, residual_name
from impasto.pipeline.catalogue import Catalogue
from impasto.pipeline.executor import Bound, Executor
from impasto.pipeline.setup import DeviceOptions, Model, Setup, wide_range
from impasto.pipeline.stages import Stage, UNetCall, UNetStage, VaeStage
from impasto.weights.checkpoint import Training

PRECISIONS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}

Say = Callable[[str], None]


@dataclass(frozen=True)
class UNetInputs:
    """As hosts hold them, channels first. Each has a row per row of `latent`, or one for all."""

    latent: Tensor
    timesteps: Tensor | float
    context: Tensor
    added: Tensor | None = None
    guidance: Tensor | None = None
    residuals: Sequence[Tensor | None] = ()  # for each skip connection in the order made, then for the middle
    twins: bool = False  # whether the second half of the rows is known to repeat the first's latent, time and guidance


def device_options(device: torch.device, dtype: torch.dtype, precision: str) -> DeviceOptions:
    """In a host, "auto" is the type that the host computes in."""
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"the model is on {device}")
    name = f"cuda:{device.index or 0}" if device.type == "cuda" else "cpu"
    return DeviceOptions(name, PRECISIONS.get(dtype, "f32") if precision == "auto" else precision)


class Adapter:
    """The packed weights, the arena and the programs of one model. `say` gets each pass's engine, `warn` all else."""

    def __init__(self, precision: str, say: Say, warn: Say) -> None:
        self.precision, self.warn, self._say = precision, warn, say
        self.calls = 0  # of the UNet
        self._lock = threading.RLock()
        self._setup: Setup | None = None
        self._executor: Executor | None = None
        self._tensors: dict[str, Tensors] = {"unet": {}, "vae": {}}
        self._catalogue, self._catalogue_is_fresh = Catalogue(), False
        self._choices: dict[Shape, Choice] = {}
        self._announced: set[Shape] = set()
        self._tuned = KernelChoices()  # the latest pass's, which also hold the VAE's
        self._overflows = False
        self._stage: Stage | None = None  # whose ports are intact
        self._context: tuple[Tensor, int, int] | None = None  # whose keys and values they hold

    @property
    def held_bytes(self) -> int:
        return self._executor.held_bytes if self._executor else 0

    def place(self, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        """Comes before the first call. It costs nothing unless something differs from the last time."""
        options = device_options(device, dtype, self.precision)
        with self._lock:
            if self._setup and (self._setup.options, self._setup.model.architecture) == (options, architecture):
                return
            self.release()
            self._setup = Setup.open(Model(architecture, Training()), options)
            self._executor, self._device = Executor(self._setup.planner, self._tensors), device
            self._catalogue_is_fresh = False

    def use(self, network: str, tensors: Tensors) -> None:
        """Repacks, in place, those that are not equal to the ones before. With none, the network is freed."""
        with self._lock:
            self._tensors = self._tensors | {network: tensors}
            self._context = None
            self._overflows &= network != "vae"
            if self._executor:
                with self._turn():
                    self._executor.switch(self._tensors)
                self._stage = None

    def begin(self) -> None:
        """A new job, whose engines are named again."""
        self._announced.clear()
        self.notice_engines()

    def notice_engines(self) -> None:
        """Those that were built, pinned or removed since the last time."""
        self._catalogue_is_fresh = False

    def release(self) -> None:
        """Free the device's memory. The next call packs the weights again."""
        with self._lock:
            self._stage = self._context = None
            if self._executor and self._executor.held_bytes:
                with self._turn():
                    self._executor.release_all()
                    self._executor.backend.close()

    def predict(self, given: UNetInputs) -> Tensor:
        """The UNet's raw output, with the latent's rows and type."""
        with self._lock:
            assert self._setup
            latent, model = given.latent, self._setup.model.architecture
            rows, _, height, width = latent.shape
            chunks, rest = divmod(given.context.shape[1], CHUNK_LENGTH)
            if rest or not chunks:
                raise UnsupportedError(
                    f"the prompt has {given.context.shape[1]} rows, not a multiple of {CHUNK_LENGTH}"
                )
            per_image, scale = 2 - rows % 2, model.vae.scale
            choice = self._choose(Shape(width * scale, height * scale, rows // per_image, per_image, chunks))
            together = choice.images_per_call * per_image
            paired = per_image == 2 and together == rows and _has_twins(given)
            controlled = any(residual is not None for residual in given.residuals)
            call = UNetCall(chunks, paired, self._tuned, residuals=controlled)
            result = _empty(latent, rows, model.unet.out_channels, height, width)
            with self._turn():
                inputs = self._by_name(given, controlled)
                for first in range(0, rows, together):
                    part = result[first : first + together]
                    images = len(part) // (1 + paired)
                    stage = UNetStage(self._setup.precision, images, height, width, (call,), hosted=True)
                    self._step(stage, inputs, given.context, first, part)
            self.calls += 1
            return result

    def missing_bytes(self, height: int, width: int) -> int:
        """What decoding a latent of this size needs beyond what is held."""
        assert self._executor
        stages = (self._vae_stage(height, width, decodes=True),)
        needed = self._executor.arena_bytes(stages) + self._executor.weights_bytes(stages, None)
        return max(0, needed - self.held_bytes)

    def decode(self, latent: Tensor) -> Tensor:
        """An unscaled latent to pixels in about -1..1."""
        assert self._setup
        images, _, height, width = latent.shape
        scale = self._setup.model.architecture.vae.scale
        return self._autoencode(latent, _empty(latent, images, 3, height * scale, width * scale), decodes=True)

    def encode(self, pixels: Tensor) -> Tensor:
        """Pixels in -1..1 to the latent's mean and log variance."""
        assert self._setup
        vae, (images, _, height, width) = self._setup.model.architecture.vae, pixels.shape
        if height % vae.scale or width % vae.scale:
            raise UnsupportedError(f"the sides of a {width}x{height} picture are not multiples of {vae.scale}")
        moments = _empty(pixels, images, 2 * vae.latent_channels, height // vae.scale, width // vae.scale)
        return self._autoencode(pixels, moments, decodes=False)

    def _choose(self, shape: Shape) -> Choice:
        assert self._setup
        setup = self._setup
        if not self._catalogue_is_fresh:
            self._catalogue_is_fresh = True
            if (catalogue := Catalogue.read(setup.target)) is not self._catalogue:
                self._catalogue, self._choices = catalogue, {}
                for text in catalogue.notes:
                    self._say(text)
        if shape not in self._choices:
            self._choices[shape] = choose(self._catalogue.engines, shape, pinned=self._catalogue.pinned)
        choice = self._choices[shape]
        if shape not in self._announced:
            self._announced.add(shape)
            profile = choice.suggested_profile if setup.target.architecture in ARCHITECTURES else None
            self._say(choice.summary + (f"\nTo tune for it: {setup.build_command(profile)}" if profile else ""))
        self._tuned = choice.engine.choices if choice.engine else KernelChoices()
        return choice

    def _by_name(self, given: UNetInputs, controlled: bool) -> dict[str, Tensor | None]:
        """Under the graph's names, channels last. None stands for zeros."""
        assert self._setup
        width = self._setup.model.architecture.unet.levels[0].channels
        inputs: dict[str, Tensor | None] = {
            "latent": given.latent.permute(0, 2, 3, 1),
            "time": sinusoids(given.timesteps, width, self._device),
        }
        inputs |= {name: t for name, t in (("added", given.added), ("guidance", given.guidance)) if t is not None}
        for index, residual in enumerate(given.residuals if controlled else ()):
            inputs[residual_name(0, index)] = None if residual is None else residual.permute(0, 2, 3, 1)
        return inputs

    def _step(
        self, stage: UNetStage, inputs: Mapping[str, Tensor | None], context: Tensor, first: int, result: Tensor
    ) -> None:
        """Compute the rows from `first` on into `result`."""
        planned, program = self._ready(stage)
        rows, paired, ports = len(result), stage.calls[0].paired, planned.inputs["step 0"]
        if odd := [name for name in ("added", "guidance") if (name in ports) != (name in inputs)]:
            raise UnsupportedError(f"the {odd[0]} conditioning is {'absent' if odd[0] in ports else 'not expected'}")
        if not inputs.keys() <= ports.keys() or (stage.calls[0].residuals and _count(inputs) != _count(ports)):
            raise UnsupportedError(f"there are {_count(inputs)} control residuals for {_count(ports)} places")

        def write(routine: str, name: str, values: Tensor | None) -> None:
            port = as_torch(program.port(planned.inputs[routine][name]))
            if values is None:
                port.zero_()
                return
            if values.shape[1:] != port.shape[1:] or 1 != len(values) < first + len(port):
                raise UnsupportedError(f"the input {name} has the shape {list(values.shape)}")
            if len(values) > 1:
                values = values[first : first + len(port)]
                if paired and len(port) == rows:
                    port, values = torch.unflatten(port, 0, (-1, 2)), _side_by_side(values)
            port.copy_(values, non_blocking=True)

        if not self._holds(context, first):
            write("prompt 0", "context", context)
            program.run("prompt 0")
            self._context = (context.clone() if context.is_cpu else context, version(context), first)
        for name, values in inputs.items():
            write("step 0", name, values)
        if stage.calls[0].residuals:
            as_torch(program.port(ports[gain_name(0)])).fill_(1)
        program.run("step 0")
        output = as_torch(program.port(planned.graphs["step 0"].outputs["prediction"])).permute(0, 3, 1, 2)
        if paired:
            result, output = _side_by_side(result), torch.unflatten(output, 0, (-1, 2))
        result.copy_(output)

    def _holds(self, context: Tensor, first: int) -> bool:
        """On a card, comparing would wait for it. A prompt that may be new is projected again, about 1% of a step."""
        if self._context is None or self._context[2] != first:
            return False
        held, counted, _ = self._context
        if context.is_cpu:
            return held.is_cpu and held.dtype == context.dtype and torch.equal(held, context)
        return held is context and 0 <= counted == version(context)

    def _autoencode(self, source: Tensor, result: Tensor, *, decodes: bool) -> Tensor:
        with self._lock:
            assert self._setup
            height, width = (source if decodes else result).shape[2:]
            stage = self._vae_stage(height, width, decodes=decodes)
            wide = replace(stage, precision=wide_range(self._setup.backend, stage.precision))
            with self._turn():
                self._run_vae(wide if self._overflows else stage, source, result)
                if wide != stage and not self._overflows and not result.isfinite().all() and source.isfinite().all():
                    self._overflows = True
                    self.warn(f"This VAE overflows float16, so it runs in {wide.precision}.")
                    self._run_vae(wide, source, result)
            return result

    def _vae_stage(self, height: int, width: int, *, decodes: bool) -> VaeStage:
        assert self._setup
        return VaeStage(self._setup.vae_precision(self._setup.precision), height, width, decodes, self._tuned)

    def _run_vae(self, stage: VaeStage, source: Tensor, result: Tensor) -> None:
        planned, program = self._ready(stage)
        (entry,), (exit_,) = planned.inputs["main"].values(), planned.graphs["main"].outputs.values()
        for image, out in zip(source, result, strict=True):
            as_torch(program.port(entry)).copy_(image.permute(1, 2, 0))
            program.run("main")
            out.copy_(as_torch(program.port(exit_))[0].permute(2, 0, 1))

    def _ready(self, stage: Stage) -> Bound:
        assert self._executor
        if stage != self._stage:
            self._stage = self._context = None
            self._executor.prepare([stage])
            self._stage = stage
            for text in self._executor.backend.take_notes():
                self.warn(text)
        return self._executor[stage]

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Our work, outside the host's torch modes, after what the host has queued and before what it queues next."""
        assert self._setup
        device = self._device
        host = torch.cuda.current_stream(device) if device.type == "cuda" else None
        try:
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast(device.type, enabled=False),
                self._setup.backend.active(),
            ):
                if host is None:
                    yield
                    return
                ours = torch.cuda.current_stream(device)
                ours.wait_stream(host)
                try:
                    yield
                finally:
                    host.wait_stream(ours)
        except MemoryError as error:
            raise UnsupportedError(f"{self._setup.backend.device} has too little free memory") from error


def sinusoids(values: Tensor | float, width: int, device: torch.device) -> Tensor:
    """[count, width] in float32: `timestep_embedding` on the device, where a host's timesteps are."""
    frequencies = _frequencies(width // 2, device)
    if isinstance(values, Tensor) and (values.numel() > 1 or not values.is_cpu):
        angles = values.to(device, non_blocking=True).reshape(-1, 1).float() * frequencies
    else:
        angles = float(values) * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1)


@lru_cache(16)
def _frequencies(count: int, device: torch.device) -> Tensor:
    return torch.exp(-math.log(10000) * torch.arange(count, dtype=torch.float32) / count)[None].to(device)


def _empty(like: Tensor, *shape: int) -> Tensor:
    """On the host's stream, so that the host may free it. Made in inference mode, we could not write to it."""
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=like.dtype, device=like.device)


def _has_twins(given: UNetInputs) -> bool:
    """Twins share the UNet's work up to the first cross-attention. On the CPU, looking is free."""
    if given.twins or not given.latent.is_cpu:
        return given.twins
    shared = [t for t in (given.latent, given.timesteps, given.guidance) if isinstance(t, Tensor) and t.ndim]
    return all(len(t) == 1 or torch.equal(*t.chunk(2)) for t in shared)


def _side_by_side(rows: Tensor) -> Tensor:
    """Hosts send all first twins and then all second ones; the graph has each pair together."""
    return torch.unflatten(rows, 0, (2, -1)).transpose(0, 1)


def _count(names: Mapping[str, object]) -> int:
    return sum(name.startswith("residual") for name in names)
