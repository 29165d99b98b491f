"""All that a bundle holds for an architecture and a list of sizes."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from impasto.backends.cpu.backend import CpuBackend
from impasto.bundle import keys
from impasto.bundle.launches import LaunchWriter, PhonePlanning
from impasto.bundle.programs import PlannedProgram, as_json, cpu_members
from impasto.bundle.tables import schedule_tables, text_tables
from impasto.bundle.weights import WeightTable
from impasto.errors import RequestError
from impasto.families.base import DENOISER, text_role
from impasto.families.common.record import RECORD_KEY, record_metadata
from impasto.families.sd.architecture import Sd2, Sdxl, StableDiffusion
from impasto.families.training import Training
from impasto.graph.values import Precision
from impasto.models.clip import CHUNK_LENGTH, POSITION_TABLE, TOKEN_TABLE
from impasto.models.config import INPAINTING_CHANNELS
from impasto.pipeline.stages import AuxNetwork, DenoiserCall, DenoiserStage, TextStage, VaeStage
from impasto.runtime.planner import Planner
from impasto.runtime.stage import Stage
from impasto.sampling.samplers import find_sampler
from impasto.sampling.schedules import SCHEDULES

FORMAT = 1
MANIFEST = "manifest.json"
MAX_SIZES, MAX_SIDE, MAX_TOKENS = 32, 4096, 1200
LEAST_SIDE = 16
USUAL_TOKENS = 300
_THREADS = 4  # a phone's large cores; bands are cut to keep so many busy
_CLIP_SKIPS = 4
_GUIDANCE_WIDTH = 256  # of every published LCM
_SPILL_HALVINGS = (2, 4, 6)  # of the largest buffer
_SCHEDULE_FIELDS = ("beta_schedule", "beta_start", "beta_end", "train_steps")
_SD2_V_SPREAD = 0.09  # as in families/sd/clues.py

Size = tuple[int, int]


@dataclass(frozen=True)
class BundleSpec:
    architecture: StableDiffusion
    training: Training  # only its betas count: the library reads the rest from each checkpoint
    sizes: Sequence[Size]
    tokens: int = USUAL_TOKENS
    opencl: bool = True
    steps: int = 100  # the most that a job may take

    def __post_init__(self) -> None:
        if self.training.prediction not in ("eps", "v"):
            raise RequestError(f"The C library runs no model that predicts {self.training.prediction}. Name another.")
        if len(self.sizes) > MAX_SIZES:
            raise RequestError(f"A bundle holds at most {MAX_SIZES} sizes. Pass fewer with --size.")
        if not 1 <= self.tokens <= MAX_TOKENS:
            raise RequestError(f"A bundle takes prompts of 1 to {MAX_TOKENS} tokens. Pass that many as --max-tokens.")
        step = self.architecture.size_step
        for size in self.sizes:
            if any(side % step or not LEAST_SIDE <= side <= MAX_SIDE for side in size):
                raise RequestError(
                    f"A bundle cannot hold {size[0]}x{size[1]}. "
                    f"Pass a --size whose sides are multiples of {step}, from {LEAST_SIDE} to {MAX_SIDE}."
                )

    @property
    def chunks(self) -> int:
        return self.architecture.context_rows(self.tokens) // CHUNK_LENGTH


class _NamedStage(NamedTuple):
    name: str
    network: str
    stage: Stage


def members(spec: BundleSpec, progress: Callable[[int, int], None]) -> Iterator[tuple[str, bytes]]:
    """Each member's name and contents."""
    architecture = _widest(spec.architecture)
    table = WeightTable(keys.network_keys(architecture))
    cpu, phone, launches = Planner(CpuBackend(_THREADS)), Planner(PhonePlanning()), LaunchWriter(table)
    stages = list(_stages(architecture, spec))
    for done, (name, network, stage) in enumerate(stages):
        progress(done, len(stages))
        precisions: tuple[Precision, ...] = ("f32", "int8") if network == DENOISER else ("f32",)
        for number, each in enumerate(_with_spilling(stage, cpu)):
            own = f"{name}-spilling{number}" if number else name
            yield from cpu_members(own, PlannedProgram.of(network, cpu.plan(each)), table, precisions).items()
        if spec.opencl:
            yield from launches.members(name, PlannedProgram.of(network, phone.plan(stage))).items()
    if spec.opencl:
        yield from launches.common_members().items()
    yield from text_tables().items()
    betas = Training(**{name: getattr(spec.training, name) for name in _SCHEDULE_FIELDS})
    for folder, own_training in {"usual": betas, "ztsnr": replace(betas, zero_terminal_snr=True)}.items():
        yield from schedule_tables(folder, architecture.noise_levels(own_training, (0, 0), 1), spec.steps).items()
    for size in spec.sizes:
        yield "{}x{}/added".format(*size), _size_conditioning(architecture, size)
    yield MANIFEST, as_json({"format": FORMAT, "settings": _settings(spec, architecture, table), **table.described()})
    progress(len(stages), len(stages))


def _widest(architecture: StableDiffusion) -> StableDiffusion:
    """With an inpainting model's inputs and an LCM's guidance. Any other checkpoint has zeros for those weights.

    The kernels pad the first filter's inputs anyway, so one plan serves all three kinds at no cost.
    """
    width = architecture.unet.guidance_width or _GUIDANCE_WIDTH
    return replace(architecture, unet=replace(architecture.unet, in_channels=INPAINTING_CHANNELS, guidance_width=width))


def _clip_skips(architecture: StableDiffusion) -> list[int]:
    """What each clip skip from 1 on comes to."""
    return [architecture.clip_skip(asked)[0] for asked in range(1, min(_CLIP_SKIPS, architecture.max_clip_skip) + 1)]


def _stages(architecture: StableDiffusion, spec: BundleSpec) -> Iterator[_NamedStage]:
    for skip in dict.fromkeys(_clip_skips(architecture)):
        for index, encoder in enumerate(architecture.encoders(skip)):
            role = text_role(index)
            yield _NamedStage(f"{role}-{skip}", role, TextStage("f32", role, encoder, CHUNK_LENGTH))
    for size in spec.sizes:
        folder, (width, height) = "{}x{}".format(*size), (side // architecture.vae.scale for side in size)
        for chunks in range(1, spec.chunks + 1):
            for way in ("paired", "single", "lean"):
                calls = (DenoiserCall(chunks * CHUNK_LENGTH, paired=way == "paired"),)
                stage = DenoiserStage(architecture, "f32", 1, height, width, calls, hoisted=way != "lean")
                yield _NamedStage(f"{folder}/{DENOISER}-{chunks}-{way}", DENOISER, stage)
        decoding = VaeStage(architecture, "f32", height, width)
        for network, half in {
            keys.DECODER: decoding,
            keys.ENCODER: replace(decoding, decodes=False),
            keys.TINY_DECODER: replace(decoding, tiny=AuxNetwork(keys.TINY_DECODER, keys.TAESD)),
        }.items():
            yield _NamedStage(f"{folder}/{network}", network, half)


def _with_spilling(stage: Stage, planner: Planner) -> Iterator[Stage]:
    """The stage, and then forms of it that keep more and more in a file, for as long as that saves much."""
    yield stage
    if isinstance(stage, VaeStage):
        whole = planner.plan(stage).plan
        least = whole.arena_bytes
        for halvings in _SPILL_HALVINGS if least > 1 << 20 else ():
            spilling = replace(stage, spill_above=whole.largest_bytes >> halvings)
            if (nbytes := planner.plan(spilling).plan.arena_bytes) > 0.8 * least:
                return
            yield spilling
            if (least := nbytes) < 16 << 20:
                return


def _size_conditioning(architecture: StableDiffusion, size: Size) -> bytes:
    """What follows the pooled prompt in SDXL's `added`, for the prompt and then for the negative."""
    encodings = [encoder.zeros(CHUNK_LENGTH) for encoder in architecture.encoders()]
    rows = (architecture.conditioning(encodings, size, 1, negative=negative) for negative in (False, True))
    tails = [row["added"][len(encodings[-1].pooled) :] for row in rows if "added" in row]
    return np.array(tails, "<f4").tobytes()


def _settings(spec: BundleSpec, architecture: StableDiffusion, table: WeightTable) -> dict[str, Any]:
    usual, euler = architecture.usual_training, find_sampler("euler")
    return {
        "title": architecture.title,
        "sizes": spec.sizes,
        "chunks": spec.chunks,
        "clip_skips": _clip_skips(architecture),
        "encoders": [
            {
                "pad_token": config.pad_token,
                "token_table": table.tensor(text_role(index), TOKEN_TABLE),
                "position_table": table.tensor(text_role(index), POSITION_TABLE),
            }
            for index, config in enumerate(architecture.text_encoders)
        ],
        "first_filter": table.tensor(DENOISER, keys.FIRST_FILTER),
        "guidance_matrix": table.tensor(DENOISER, keys.GUIDANCE_MATRIX),
        "v_clue": _v_clue(architecture, table),
        "latent_scale": usual.latent_scale,
        "zero_empty_negative": isinstance(architecture, Sdxl) and not architecture.is_refiner,
        "colours": np.ravel(architecture.latent_format(usual).colours).tolist(),
        "record": _record(spec),
        "schedules": {name: {"unit_variance": euler.initial_scale(name, 0.0) == 1} for name in SCHEDULES},
        "other_files": keys.OTHER_FILES,
    }


def _v_clue(architecture: StableDiffusion, table: WeightTable) -> Mapping[str, float] | None:
    """An SD 2 file does not say what it predicts, but the spread of one norm's biases tells."""
    if not isinstance(architecture, Sd2):
        return None
    levels = architecture.unet.levels
    name = f"up_blocks.{len(levels) - 1}.attentions.{len(levels[0].up) - 1}.transformer_blocks.0.norm1.bias"
    return {"tensor": table.tensor(DENOISER, name), "spread": _SD2_V_SPREAD} if levels[0].up[-1] else None


def _record(spec: BundleSpec) -> dict[str, Any]:
    """What the plans take for granted and shapes do not show. A file that records otherwise is refused."""
    own = spec.architecture
    sections: dict[str, Any] = json.loads(
        record_metadata(own.unet, own.vae, own.text_encoders, spec.training)[RECORD_KEY]
    )
    return sections | {"training": {name: sections["training"][name] for name in _SCHEDULE_FIELDS}}
