"""Runs the UNet and the VAE on a host's tensors. On a card a UNet call only queues work: it never waits for any."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from impasto.checkpoints.checkpoint import Training
from impasto.engines.available import AvailableEngines
from impasto.engines.choose_engine import Choice, Shape, choose
from impasto.engines.profile import Profile
from impasto.engines.tuned_kernels import KernelChoices
from impasto.hosts.tensors import UnsupportedError, as_torch, version
from impasto.hosts.unet_ports import UNetInputs, UNetPorts
from impasto.models.clip import CHUNK_LENGTH
from impasto.models.config import ARCHITECTURES, Architecture
from impasto.pipeline.model import DeviceOptions, Model, ModelOnDevice, wide_range
from impasto.pipeline.stages import DenoiserCall, DenoiserStage, Stage, VaeStage
from impasto.runtime.executor import MOST_PROGRAMS, Bound, Executor
from impasto.tensors.stored import Tensors

PRECISIONS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}

Say = Callable[[str], None]


class _Key(NamedTuple):
    """What tells two UNet stages apart, in a form that is quick to hash."""

    images: int
    height: int
    width: int
    chunks: int
    paired: bool
    controlled: bool
    engine: str | None


def device_options(device: torch.device, dtype: torch.dtype, precision: str) -> DeviceOptions:
    """In a host, "auto" is the type that the host computes in."""
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"the model is on {device}")
    name = f"cuda:{device.index or 0}" if device.type == "cuda" else "cpu"
    return DeviceOptions(name, PRECISIONS.get(dtype, "f32") if precision == "auto" else precision)


class Adapter:
    """The packed weights, the arena and the programs of one model. `say` gets each pass's engine, `warn` all else.

    `how_to_build` words the advice for a size that has no engine, where the `impasto` command is not at hand.
    """

    def __init__(
        self, precision: str, say: Say, warn: Say, how_to_build: Callable[[Profile], str] | None = None
    ) -> None:
        self.precision, self.warn, self._say, self._how_to_build = precision, warn, say, how_to_build
        self.calls = 0  # of the UNet
        self._lock = threading.RLock()
        self._setup: ModelOnDevice | None = None
        self._executor: Executor | None = None
        self._tensors: dict[str, Tensors] = {"unet": {}, "vae": {}}
        self._catalogue, self._catalogue_is_fresh = AvailableEngines(), False
        self._choices: dict[Shape, Choice] = {}
        self._announced: set[Shape] = set()
        self._tuned = KernelChoices()  # the latest pass's, which also hold the VAE's
        self._overflows = False
        self._placed: object = None
        self._ports: dict[_Key, UNetPorts] = {}
        # Whose keys and values the arena holds: the ports, their first row, the context and its version.
        self._prompt: tuple[UNetPorts, int, Tensor, int] | None = None
        self._stream: torch.cuda.Stream | None = None

    @property
    def held_bytes(self) -> int:
        return self._executor.held_bytes if self._executor else 0

    def place(self, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        """Comes before the first call. It costs nothing unless something differs from the last time."""
        with self._lock:
            if self._placed == (architecture, device, dtype):
                return
            options = device_options(device, dtype, self.precision)
            self.release()
            self._setup = ModelOnDevice.open(Model(architecture, Training()), options)
            self._executor, self._device = Executor(self._setup.planner, self._tensors), device
            self._placed, self._stream, self._catalogue_is_fresh = (architecture, device, dtype), None, False

    def use(self, network: str, tensors: Tensors) -> None:
        """Repacks, in place, those that are not equal to the ones before. With none, the network is freed."""
        with self._lock:
            self._tensors = self._tensors | {network: tensors}
            self._forget_ports()
            self._overflows &= network != "vae"
            if self._executor:
                with self._turn():
                    self._executor.switch(self._tensors)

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
            self._forget_ports()
            if self._executor and self._executor.held_bytes:
                with self._turn():
                    self._executor.release_all()
                    self._executor.backend.close()

    def predict(self, given: UNetInputs) -> Tensor:
        """The UNet's raw output, with the latent's rows and type."""
        with self._lock, torch.no_grad():
            assert self._setup
            rows, _, height, width = given.latent.shape
            chunks, rest = divmod(given.context.shape[1], CHUNK_LENGTH)
            if rest or not chunks:
                raise UnsupportedError(
                    f"the prompt has {given.context.shape[1]} rows, not a multiple of {CHUNK_LENGTH}"
                )
            per_image, scale = 2 - rows % 2, self._setup.model.architecture.vae.scale
            choice = self._choose(Shape(width * scale, height * scale, rows // per_image, per_image, chunks))
            together = choice.images_per_call * per_image
            paired = per_image == 2 and together == rows and _has_twins(given)
            controlled = any(residual is not None for residual in given.residuals)
            engine, parts = choice.engine.name if choice.engine else None, []
            for first in range(0, rows, together):
                images = min(together, rows - first) // (1 + paired)
                key = _Key(images, height, width, chunks, paired, controlled, engine)
                ports = self._ports.get(key) or self._bind(key)
                self._join_host()  # a captured graph runs on any stream, so no step needs an event
                if not self._holds(ports, given.context, first):
                    self._prompt = None
                    ports.project(given.context, first)
                    kept = given.context.clone() if given.context.is_cpu else given.context
                    self._prompt = (ports, first, kept, version(given.context))
                parts.append(ports.step(given, first))
            self.calls += 1
            return torch.cat(parts) if parts[1:] else parts[0]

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
            if (catalogue := AvailableEngines.read(setup.target)) is not self._catalogue:
                self._catalogue, self._choices = catalogue, {}
                self._forget_ports()
                for text in catalogue.notes:
                    self._say(text)
        if shape not in self._choices:
            self._choices[shape] = choose(self._catalogue.engines, shape, pinned=self._catalogue.pinned)
        choice = self._choices[shape]
        if shape not in self._announced:
            self._announced.add(shape)
            profile = choice.suggested_profile if setup.target.architecture in ARCHITECTURES else None
            advise = self._how_to_build or setup.build_command
            self._say(choice.summary + (f"\nTo tune for it: {advise(profile)}" if profile else ""))
        self._tuned = choice.engine.choices if choice.engine else KernelChoices()
        return choice

    def _bind(self, key: _Key) -> UNetPorts:
        assert self._setup
        call = DenoiserCall(key.chunks, key.paired, self._tuned, residuals=key.controlled)
        stage = DenoiserStage(self._setup.precision, key.images, key.height, key.width, (call,), hosted=True)
        with self._turn():
            ports = UNetPorts(self._ready(stage), key.paired)
        self._ports[key] = ports
        return ports

    def _forget_ports(self) -> None:
        self._ports, self._prompt = {}, None

    def _holds(self, ports: UNetPorts, context: Tensor, first: int) -> bool:
        """On a card, comparing would wait for it, so a prompt that may be new is projected again."""
        if self._prompt is None or self._prompt[:2] != (ports, first):
            return False
        held, counted = self._prompt[2:]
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
        backend, self._prompt = self._executor.backend, None
        if self._executor.arena_bytes([stage]) > backend.arena_bytes or len(self._ports) >= MOST_PROGRAMS:
            self._ports.clear()  # they would keep the old arena
        self._executor.prepare([stage])
        for text in backend.take_notes():
            self.warn(text)
        return self._executor[stage]

    def _join_host(self) -> torch.cuda.Stream | None:
        """The host's stream, once it follows the one that last used the arena."""
        if self._device.type != "cuda":
            return None
        stream = torch.cuda.current_stream(self._device)
        if self._stream is not None and self._stream != stream:
            stream.wait_stream(self._stream)
        self._stream = stream
        return stream

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """For packing, capturing and the VAE: outside the host's torch modes, on the back end's stream, in order."""
        assert self._setup
        device, host = self._device, self._join_host()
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
