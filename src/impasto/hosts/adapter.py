"""Runs the denoiser and the VAE on a host's tensors. On a card a UNet call only queues work: it never waits for any."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from impasto._units import format_need, format_room
from impasto.engines.available import AvailableEngines
from impasto.engines.choose_engine import Choice, Shape, choose
from impasto.engines.profile import Profile
from impasto.engines.tuned_kernels import KernelChoices
from impasto.families.base import DENOISER, VAE, Architecture
from impasto.families.common.transformer import Transformer
from impasto.families.registry import published
from impasto.families.training import Training
from impasto.graph.values import BYTE_TYPES, ITEM_BYTES, Precision
from impasto.hosts.tensors import TooLittleMemoryError, UnsupportedError, as_torch, latest_whole, version
from impasto.hosts.transformer_ports import TransformerInputs, TransformerPorts
from impasto.hosts.unet_ports import UNetInputs, UNetPorts
from impasto.models.clip import CHUNK_LENGTH
from impasto.pipeline.devices import DeviceOptions, wide_range
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.stages import DenoiserCall, DenoiserStage, VaeStage, Wiring
from impasto.runtime.executor import MOST_PROGRAMS, Bound, Executor
from impasto.runtime.stage import Stage
from impasto.tensors.stored import StoredTensor, Tensors

PRECISIONS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}

Log = Callable[[str], None]


class _StageKey(NamedTuple):
    """The fields that tell two UNet stages apart, in a form that is quick to hash."""

    images: int
    height: int
    width: int
    chunks: int
    paired: bool
    wirings: tuple[Wiring, ...]
    engine: str | None


def device_options(device: torch.device, dtype: torch.dtype, precision: str) -> DeviceOptions:
    """The options for a host's torch device. The precision "auto" means the type that the host computes in."""
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"the model is on {device}")
    name = f"cuda:{device.index or 0}" if device.type == "cuda" else "cpu"
    return DeviceOptions(name, PRECISIONS.get(dtype, "f32") if precision == "auto" else precision)


def usual_model(architecture: Architecture) -> Model:
    """A host samples by its own settings, so any training of the architecture will do."""
    if isinstance(architecture, Transformer):
        return Model(architecture, architecture.training(architecture.possible_variants()[0]))
    return Model(architecture, Training())


class Adapter:
    """The packed weights, the arena and the programs of one model.

    `info` is told each pass's engine, and `warn` all else. `how_to_build` words the advice for a size that an
    engine just misses, where the `impasto` command is not at hand.
    """

    def __init__(
        self, precision: str, info: Log, warn: Log, how_to_build: Callable[[Profile], str] | None = None
    ) -> None:
        self.precision, self.warn, self._info, self._how_to_build = precision, warn, info, how_to_build
        self.attention = "auto"  # it changes no weight, so each job may have its own
        self.calls = 0  # how often the denoiser has run
        self._lock = threading.RLock()
        self._setup: ModelOnDevice | None = None
        self._executor: Executor | None = None
        self._tensors: dict[str, Tensors] = {"unet": {}, "vae": {}}
        self._available, self._available_is_fresh = AvailableEngines(), False
        self._choices: dict[Shape, Choice] = {}
        self._announced: set[Shape] = set()
        self._tuned = KernelChoices()  # the latest pass's kernel choices, which cover the VAE too
        self._vae_overflows = False
        self._placement: object = None
        self._ports: dict[Hashable, Any] = {}
        self._conditioned: TransformerPorts | None = None  # whose hoisted work is in the arena
        # The prompt whose keys and values are in the arena: its ports, first row, context and the context's version.
        self._prompt: tuple[UNetPorts, int, Tensor, int] | None = None
        self._stream: torch.cuda.Stream | None = None

    @property
    def held_bytes(self) -> int:
        return self._executor.held_bytes if self._executor else 0

    def least_weights_bytes(self, dtype: torch.dtype) -> int:
        """What the denoiser's weights take on a card at the least, if the host computes in `dtype`.

        Only a plan tells which layers stay in 16 bits, and that needs a call's sizes.
        """
        width = 1 if self.precision in BYTE_TYPES else ITEM_BYTES.get(cast(Precision, self.precision), dtype.itemsize)
        return sum(_least_bytes(tensor, width) for tensor in self._tensors[DENOISER].values())

    def place(self, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        """Open the back end, before the first call. This costs nothing unless an argument differs from last time."""
        with self._lock:
            if self._placement == (architecture, device, dtype):
                return
            options = device_options(device, dtype, self.precision)
            self.release()
            self._setup = ModelOnDevice.open(usual_model(architecture), options)
            self._executor, self._device = Executor(self._setup.planner, self._tensors), device
            self._placement, self._stream, self._available_is_fresh = (architecture, device, dtype), None, False

    def use(self, network: str, tensors: Tensors) -> None:
        """Set a network's weights, repacking in place only those that changed. No tensors frees the network."""
        with self._lock:
            self._tensors = self._tensors | {network: tensors}
            self._forget_ports()
            self._vae_overflows &= network != "vae"
            if self._executor:
                with self._on_backend():
                    self._executor.switch(self._tensors)

    def begin(self) -> None:
        """Start a new job, whose engines are looked up and announced again."""
        self._announced.clear()
        self.rescan_engines()

    def rescan_engines(self) -> None:
        """Have the next call look for engines that were built, pinned or removed since the last one."""
        self._available_is_fresh = False

    def release(self) -> None:
        """Free the device's memory. The next call packs the weights again."""
        with self._lock:
            self._forget_ports()
            if self._executor and self._executor.held_bytes:
                with self._on_backend():
                    self._executor.release_all()
                    self._executor.backend.close()

    def predict(self, inputs: UNetInputs) -> Tensor:
        """The UNet's raw output, with the latent's rows and type."""
        with self._lock, torch.no_grad():
            assert self._setup
            rows, _, height, width = inputs.latent.shape
            chunks, rest = divmod(inputs.context.shape[1], CHUNK_LENGTH)
            if rest or not chunks:
                raise UnsupportedError(
                    f"the prompt has {inputs.context.shape[1]} rows, not a multiple of {CHUNK_LENGTH}"
                )
            per_image, scale = 2 - rows % 2, self._setup.model.architecture.vae.scale
            choice = self._choose(Shape(width * scale, height * scale, rows // per_image, per_image, chunks))
            together = choice.images_per_call * per_image
            paired = per_image == 2 and together == rows and _has_equal_halves(inputs)
            engine, parts = choice.engine.name if choice.engine else None, []
            for first in range(0, rows, together):
                images = min(together, rows - first) // (1 + paired)
                key = _StageKey(images, height, width, chunks, paired, inputs.wirings, engine)
                ports = self._ports.get(key) or self._bind(key)
                self._join_host_stream()  # a captured graph runs on any stream, so no step needs an event
                if not self._is_projected(ports, inputs.context, first):
                    self._prompt = None
                    ports.project(inputs.context, first)
                    kept = inputs.context.clone() if inputs.context.is_cpu else inputs.context
                    self._prompt = (ports, first, kept, version(inputs.context))
                parts.append(ports.step(inputs, first))
            self.calls += 1
            return torch.cat(parts) if parts[1:] else parts[0]

    def transform(self, inputs: TransformerInputs) -> Tensor:
        """A transformer's raw output for the picture's tokens, in their type."""
        with self._lock, torch.no_grad():
            assert self._setup
            parts = []
            for alike in inputs.alike_runs():
                choice = self._choose(shape := alike.shape(self._setup.model.usual_tokens))
                for part in alike.split(choice.images_per_call * shape.rows_per_image):
                    stage = part.stage(self._setup.safe_precision(DENOISER), self._tuned)
                    stage = replace(stage, eight_bits=self._setup.with_attention(self.attention).eight_bits)
                    if (ports := self._ports.get(stage)) is None:
                        with self._on_backend():
                            ports = TransformerPorts(self._prepare(stage), self._tensors[DENOISER])
                        self._ports[stage] = ports
                        self._announce_attention(stage)
                    self._join_host_stream()
                    resumes, self._conditioned = self._conditioned is ports, None
                    parts.append(ports.step(part, resumes=resumes))
                    self._conditioned = ports
            self.calls += 1
            return torch.cat(parts) if parts[1:] else parts[0]

    def missing_bytes(self, height: int, width: int) -> int:
        """The bytes that decoding a latent of this size needs beyond those already held."""
        return self._missing_bytes(self._vae_stage(height, width, decodes=True))

    def decode(self, latent: Tensor) -> Tensor:
        """Decode an unscaled latent to pixels in about -1..1."""
        assert self._setup
        images, _, height, width = latent.shape
        scale = self._setup.model.architecture.vae.scale
        return self._autoencode(latent, _empty(latent, images, 3, height * scale, width * scale), decodes=True)

    def encode(self, pixels: Tensor) -> Tensor:
        """Encode pixels in -1..1 to the latent's mean and log variance."""
        assert self._setup
        vae, (images, _, height, width) = self._setup.model.architecture.vae, pixels.shape
        if height % vae.scale or width % vae.scale:
            raise UnsupportedError(f"the sides of a {width}x{height} picture are not multiples of {vae.scale}")
        moments = _empty(pixels, images, 2 * vae.latent_channels, height // vae.scale, width // vae.scale)
        return self._autoencode(pixels, moments, decodes=False)

    def _choose(self, shape: Shape) -> Choice:
        assert self._setup
        setup = self._setup
        if not self._available_is_fresh:
            self._available_is_fresh = True
            if (available := AvailableEngines.read(setup.target)) is not self._available:
                self._available, self._choices = available, {}
                self._forget_ports()
                for text in available.notes:
                    self._info(text)
        if shape not in self._choices:
            self._choices[shape] = choose(self._available.engines, shape, pinned=self._available.pinned)
        choice = self._choices[shape]
        if shape not in self._announced:
            self._announced.add(shape)
            is_worth_it = choice.just_missed and setup.target.architecture in published()
            profile = choice.suggested_profile if is_worth_it else None
            advise = self._how_to_build or setup.build_command
            self._info(choice.summary + (f"\nTo tune for it: {advise(profile)}" if profile else ""))
        self._tuned = choice.engine.choices if choice.engine else KernelChoices()
        return choice

    def _bind(self, key: _StageKey) -> UNetPorts:
        assert self._setup
        call = DenoiserCall(CHUNK_LENGTH * key.chunks, key.paired, self._tuned)
        shape = (key.images, key.height, key.width, (call,))
        stage = DenoiserStage(
            self._setup.model.architecture,
            self._setup.working_precision,
            *shape,
            wirings=key.wirings,
            hosted=True,
            eight_bits=self._setup.eight_bits,
        )
        with self._on_backend():
            ports = UNetPorts(self._prepare(stage), key.paired)
        self._ports[key] = ports
        self._announce_attention(stage)
        return ports

    def _announce_attention(self, stage: DenoiserStage) -> None:
        assert self._setup and self._executor
        for text in self._setup.with_attention(self.attention).rounding_notes(map(self._executor.plan, [stage])):
            self._info(text)

    def _forget_ports(self) -> None:
        self._ports, self._prompt, self._conditioned = {}, None, None

    def _is_projected(self, ports: UNetPorts, context: Tensor, first: int) -> bool:
        """Whether the arena already holds this prompt's keys and values.

        On a card, comparing values would wait for it, so a prompt that may be new counts as new.
        """
        if self._prompt is None or self._prompt[:2] != (ports, first):
            return False
        held, held_version = self._prompt[2:]
        if context.is_cpu:
            return held.is_cpu and held.dtype == context.dtype and torch.equal(held, context)
        return held is context and 0 <= held_version == version(context)

    def _autoencode(self, source: Tensor, result: Tensor, *, decodes: bool) -> Tensor:
        with self._lock:
            assert self._setup
            height, width = (source if decodes else result).shape[2:]
            stage = self._vae_stage(height, width, decodes=decodes)
            wide = replace(stage, precision=wide_range(self._setup.backend, stage.precision))
            with self._on_backend():
                self._run_vae(wide if self._vae_overflows else stage, source, result)
                if (
                    wide != stage
                    and not self._vae_overflows
                    and not result.isfinite().all()
                    and source.isfinite().all()
                ):
                    self._vae_overflows = True
                    self.warn(f"This VAE overflows float16, so it runs in {wide.precision}.")
                    self._run_vae(wide, source, result)
            return result

    def _vae_stage(self, height: int, width: int, *, decodes: bool) -> VaeStage:
        assert self._setup
        return VaeStage(
            self._setup.model.architecture, self._setup.safe_precision(VAE), height, width, decodes, self._tuned
        )

    def _run_vae(self, stage: VaeStage, source: Tensor, result: Tensor) -> None:
        planned, program = self._prepare(stage)
        (entry,), (exit_,) = planned.inputs[planned.main].values(), planned.graphs[planned.main].outputs.values()
        for image, out in zip(source, result, strict=True):
            as_torch(program.port(entry)).copy_(image.permute(1, 2, 0))
            program.run(planned.main)
            out.copy_(as_torch(program.port(exit_))[0].permute(2, 0, 1))

    def _missing_bytes(self, stage: Stage) -> int:
        assert self._executor
        executor = self._executor
        packed = sum(map(executor.network_bytes, {slot.network for slot in stage.slots}))
        arena = executor.arena_bytes([stage]) - executor.backend.arena_bytes
        return max(0, executor.weights_bytes([stage]) - packed) + max(0, arena)

    def _prepare(self, stage: Stage) -> Bound:
        assert self._executor
        backend, self._prompt, self._conditioned = self._executor.backend, None, None
        # Windows' driver spills into the host's memory and does not fail, so waiting for an error would not do.
        if (missing := self._missing_bytes(stage)) and (free := backend.free_bytes()) is not None and missing > free:
            need, room = format_need(missing), format_room(free)
            reason = f"it needs {need} more in Impasto, and {backend.device} has {room} free"
            raise TooLittleMemoryError(reason, missing)
        if self._executor.arena_bytes([stage]) > backend.arena_bytes or len(self._ports) >= MOST_PROGRAMS:
            self._ports.clear()  # the ports' views would keep the old arena alive
        self._executor.prepare([stage])
        for text in backend.take_notes():
            self.warn(text)
        return self._executor[stage]

    def _join_host_stream(self) -> torch.cuda.Stream | None:
        """Return the host's stream, after making it wait for the stream that last used the arena."""
        if self._device.type != "cuda":
            return None
        stream = torch.cuda.current_stream(self._device)
        if self._stream is not None and self._stream != stream:
            stream.wait_stream(self._stream)
        self._stream = stream
        return stream

    @contextmanager
    def _on_backend(self) -> Iterator[None]:
        """Run the block outside the host's torch modes, on the back end's stream, in order with the host's work.

        Packing, capturing and the VAE need this.
        """
        assert self._setup
        device, host = self._device, self._join_host_stream()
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
        finally:
            latest_whole.cache_clear()


def _least_bytes(tensor: StoredTensor, width: int) -> int:
    if not tensor.encoding:
        return width * math.prod(tensor.shape)
    return sum(part.shape[0] * part.dtype.itemsize for part in tensor.encoded.values())


def _empty(like: Tensor, *shape: int) -> Tensor:
    """A result tensor on the host's stream, so that the host may free it, and writable outside inference mode."""
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=like.dtype, device=like.device)


def _has_equal_halves(inputs: UNetInputs) -> bool:
    """Whether the second half of the rows repeats the first. Only on the CPU is comparing them free.

    Equal halves share the UNet's work up to the first cross-attention.
    """
    if inputs.equal_halves or not inputs.latent.is_cpu:
        return inputs.equal_halves
    shared = [t for t in (inputs.latent, inputs.timesteps, inputs.guidance) if isinstance(t, Tensor) and t.ndim]
    return all(len(t) == 1 or torch.equal(*t.chunk(2)) for t in shared)
