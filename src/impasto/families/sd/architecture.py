"""SD 1, SD 2 and SDXL: a UNet, and one or two CLIP text encoders."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np

from impasto.errors import RequestError
from impasto.families.base import DENOISER, VAE, Architecture, Defaults, DenoiserShape, SingleFile, text_role
from impasto.families.common.clip import ClipEncoder, after_penultimate
from impasto.families.common.config_key import config_key
from impasto.families.common.lora_names import LoraModules, encoder_layers, modules_of
from impasto.families.common.record import record_metadata
from impasto.families.latents import LatentFormat
from impasto.families.sd.block_weights import BASE, block_weights
from impasto.families.sd.ldm_layout import ldm_entries
from impasto.families.sd.lora_names import PROMPT_WIDTHS, unet_layers
from impasto.families.text import Encoding, TokenizedPrompt
from impasto.families.training import Distillation, Training
from impasto.graph.builder import Rewrite
from impasto.graph.graph import Graph
from impasto.graph.values import ceil_div
from impasto.models.clip import CHUNK_LENGTH
from impasto.models.config import (
    CLIP_L,
    INPAINTING_CHANNELS,
    OPENCLIP_G,
    OPENCLIP_H,
    SD15_UNET,
    SD21_UNET,
    SDXL_UNET,
    ClipConfig,
    UNetConfig,
    VaeConfig,
)
from impasto.models.embeddings import guidance_embedding, timestep_embedding
from impasto.models.unet import unet
from impasto.sampling.levels import ALIGNED_SD, ALIGNED_SDXL, BetaLevels, FlowLevels, NoiseLevels
from impasto.tensors.stored import Floats, Tensors
from impasto.text.prompts import CHUNK_TOKENS, Chunk, Embedding, parse_prompt
from impasto.text.syntax import WebUiSyntax

_SCORES = {False: 6.0, True: 2.5}  # how good a picture the refiner is told to make, and in the negative to avoid
_LATENT_COLUMNS = 4 * 3 * 3  # of the first filter

# The settings that each kind's makers give.
_FEW_STEP: dict[Distillation, Defaults] = {
    **dict.fromkeys(("turbo", "lightning", "hyper", "pcm", "few-step"), Defaults(4, 1, "euler", "trailing")),
    "lcm": Defaults(4, 1, "lcm", "lcm"),
    "dmd2": Defaults(4, 1, "lcm", "trailing"),
    "tcd": Defaults(4, 1, "ddim", "lcm"),  # TCD's own sampler with a gamma of 0
    "flash": Defaults(7, 3, "dpm++sde", "karras"),
}
_ONE_STEP_TIMESTEPS = {"dmd2": 399, "hyper": 800}  # these one-step models are told that pure noise is at this timestep

# ComfyUI publishes these figures.
_SD_COLOURS = ((0.3512, 0.2297, 0.3227), (0.3250, 0.4974, 0.2350), (-0.2829, 0.1762, 0.2721),
               (-0.2120, -0.2616, -0.7177), (0.0, 0.0, 0.0))  # fmt: skip
_SDXL_COLOURS = ((0.3651, 0.4232, 0.4341), (-0.2533, -0.0042, 0.1068), (0.1076, 0.1111, -0.0362),
                 (-0.3165, -0.2492, -0.2188), (0.1084, -0.0175, -0.0011))  # fmt: skip


@dataclass(frozen=True)
class StableDiffusion(Architecture):
    unet: UNetConfig
    text_encoders: tuple[ClipConfig, ...]

    syntax = WebUiSyntax()
    takes_controlnets = has_unet = True
    usual_training: ClassVar[Training] = Training()
    usual_encoders: ClassVar[tuple[ClipConfig, ...]]
    usual_vae: ClassVar[str] = "stabilityai/sd-vae-ft-mse"
    _colours: ClassVar[tuple[tuple[float, float, float], ...]] = _SD_COLOURS
    _aligned_steps: ClassVar[tuple[float, ...]] = ALIGNED_SD

    @property
    def key(self) -> str:
        known = (name for name, architecture in ARCHITECTURES.items() if architecture.unet == self.unet)
        return next(known, None) or config_key("unet", self.unet)

    @property
    def is_inpainting(self) -> bool:
        return self.unet.in_channels == INPAINTING_CHANNELS

    @property
    def embeds_cfg_scale(self) -> bool:
        return bool(self.unet.guidance_width)

    def defaults(self, training: Training) -> Defaults:
        usual = _FEW_STEP[training.distillation] if training.distillation else Defaults()
        return usual._replace(
            sampler="lcm" if _highest_timestep(training) else usual.sampler,
            steps=training.distilled_steps or usual.steps,
            cfg_scale=7 if self.embeds_cfg_scale else usual.cfg_scale,
            scheduler="simple" if training.prediction == "flow" else usual.scheduler,
        )

    def denoiser(self, shape: DenoiserShape, rewrites: Sequence[Rewrite] = ()) -> Graph:
        images, height, width, tokens, paired, *_ = shape
        return unet(self.unet, images, height, width, tokens, paired=paired, rewrites=rewrites)

    @property
    def context_width(self) -> int:
        return self.unet.context_width

    def conditioning(
        self, encodings: Sequence[Encoding], size: tuple[int, int], guidance: float, *, negative: bool
    ) -> Mapping[str, Floats]:
        config, (width, height) = self.unet, size
        inputs = {"context": np.concatenate([encoding.hidden for encoding in encodings], axis=1)}
        if config.added_width:
            target = [_SCORES[negative]] if self.is_refiner else [height, width]
            sizes = timestep_embedding([height, width, 0, 0, *target], config.size_width)  # original, crop, target
            inputs["added"] = np.concatenate([encodings[-1].pooled, sizes.ravel()])
        if config.guidance_width:
            inputs["guidance"] = guidance_embedding(guidance, config.guidance_width)
        return inputs

    def timestep_inputs(self, timesteps: Sequence[float]) -> Mapping[str, Floats]:
        return {"time": timestep_embedding(timesteps, self.unet.levels[0].channels)}

    def noise_levels(self, training: Training, size: tuple[int, int], steps: int) -> NoiseLevels:
        if training.prediction == "flow":
            return FlowLevels(training.shift)
        return _noise_levels(training, self._aligned_steps)

    def tokenize(self, text: str, embeddings: Sequence[Embedding] = ()) -> TokenizedPrompt:
        return self.tokenize_schedule([text], embeddings)[0]

    def tokenize_schedule(self, texts: Sequence[str], embeddings: Sequence[Embedding] = ()) -> list[TokenizedPrompt]:
        """As in A1111, the shorter texts are filled up with empty chunks."""
        entries = [parse_prompt(text, embeddings) for text in texts]
        count = max(map(len, entries))
        padded = ((*chunks, *[Chunk()] * (count - len(chunks))) for chunks in entries)
        return [TokenizedPrompt({ClipEncoder.vocabulary: chunks}, CHUNK_LENGTH * count) for chunks in padded]

    def context_rows(self, tokens: int) -> int:
        return CHUNK_LENGTH * max(1, ceil_div(tokens, CHUNK_TOKENS))

    def profile_chunks(self, rows: int) -> int:
        return rows // CHUNK_LENGTH

    def encoders(self, clip_skip: int = 1) -> tuple[ClipEncoder, ...]:
        return tuple(ClipEncoder(config, config.layers - clip_skip + 1, normed=True) for config in self.text_encoders)

    @property
    def max_clip_skip(self) -> int:
        return self.text_encoders[0].layers

    def clip_skip(self, asked: int) -> tuple[int, list[str]]:
        return 1, ["Clip skip has no effect on SD 2 and SDXL, which always use the layer before the last."] * (
            asked > 2
        )

    @property
    def embedding_widths(self) -> tuple[int, ...]:
        return tuple(config.width for config in self.text_encoders)

    def latent_format(self, training: Training) -> LatentFormat:
        return LatentFormat(training.latent_scale, self._colours)

    def lora_modules(self, role: str, tensor_names: tuple[str, ...]) -> LoraModules:
        return unet_layers(self.unet, tensor_names) if role == DENOISER else encoder_layers(tensor_names)

    @property
    def lora_title(self) -> str | None:
        return PROMPT_WIDTHS.get(self.unet.context_width)

    def lora_block_weigher(self, written: str, tensor_names: tuple[str, ...]) -> Callable[[str, str], float]:
        weights = block_weights(written, self.unet, modules_of(tensor_names))
        return lambda role, name: weights.get(name.rpartition(".")[0], 1.0) if role == DENOISER else weights[BASE]

    def lora_columns(self, tensor_name: str) -> int | None:
        """An ordinary model's LoRA suits the inpainting model that was made from it."""
        return _LATENT_COLUMNS if self.is_inpainting and tensor_name == "conv_in.weight" else None

    def refiner_misfit(self, refiner: Architecture) -> str | None:
        if not isinstance(refiner, type(self)):
            return f"is of the {refiner.family} family, so it cannot refine this {self.family} model. Name another."
        if len(refiner.text_encoders) > len(self.text_encoders):
            return f"is a base model, so it cannot refine this {self.family} model. Name another."
        if refiner.is_inpainting or refiner.unet.guidance_width != self.unet.guidance_width:
            return "takes other inputs than a refiner does. Name an ordinary checkpoint."
        return None

    def single_file(self, tensors: Mapping[str, Tensors], training: Training, *, gguf: bool) -> SingleFile:
        entries = ldm_entries(self.family, self.unet, self.vae, self.text_encoders, tensors)
        notes = []
        if training.prediction == "v" and isinstance(self, Sd1):
            notes.append("Other programs read the mark of v-prediction only in SDXL files, so tell them yourself.")
        if training.prediction in ("x0", "flow"):
            notes.append(f"Other programs do not read that the model predicts {training.prediction}, so tell them.")
        recorded = ("beta_schedule", "beta_start", "beta_end", "train_steps", "latent_scale")
        if unusual := [name for name in recorded if getattr(training, name) != getattr(self.usual_training, name)]:
            notes.append(f"The model has its own {' and '.join(unusual)}, which only Impasto reads from the file.")
        return SingleFile(entries, record_metadata(self.unet, self.vae, self.text_encoders, training), notes)


class Sd1(StableDiffusion):
    family, title = "sd1", "SD 1"
    usual_encoders = (CLIP_L,)

    def clip_skip(self, asked: int) -> tuple[int, list[str]]:
        return asked, []


class Sd2(StableDiffusion):
    family, title = "sd2", "SD 2"
    usual_encoders = (OPENCLIP_H,)


class Sdxl(StableDiffusion):
    family, title = "sdxl", "SDXL"
    overflows_f16 = (VAE,)
    usual_training = Training(latent_scale=0.13025, native_size=1024)
    usual_encoders = (CLIP_L, OPENCLIP_G)
    usual_vae = "stabilityai/sdxl-vae"
    _colours, _aligned_steps = _SDXL_COLOURS, ALIGNED_SDXL

    @property
    def is_refiner(self) -> bool:
        """The refiner has OpenCLIP-G alone, and an aesthetic score in place of the target size."""
        return len(self.text_encoders) == 1

    @property
    def folder_names(self) -> Mapping[str, str]:
        return {**super().folder_names, **({text_role(0): "text_encoder_2"} if self.is_refiner else {})}

    def encoders(self, clip_skip: int = 1) -> tuple[ClipEncoder, ...]:
        placed = enumerate(self.text_encoders, -len(self.text_encoders))
        return tuple(ClipEncoder(config, config.layers - 1, normed=False, place=place) for place, config in placed)

    def idle_tensors(self, role: str) -> Collection[str]:
        encoders = {text_role(index): config for index, config in enumerate(self.text_encoders)}
        return after_penultimate(encoders[role]) if role in encoders else ()


ARCHITECTURES: dict[str, StableDiffusion] = {
    "sd15": Sd1(VaeConfig(), SD15_UNET, Sd1.usual_encoders),
    "sd21": Sd2(VaeConfig(), SD21_UNET, Sd2.usual_encoders),
    "sdxl": Sdxl(VaeConfig(), SDXL_UNET, Sdxl.usual_encoders),
}


def require_unet(architecture: Architecture, feature: str) -> StableDiffusion:
    """The architecture, for a feature that only the UNet families have."""
    if not isinstance(architecture, StableDiffusion):
        raise RequestError(f"{feature} is only for SD 1, SD 2 and SDXL, and this model is {architecture.title}.")
    return architecture


def _highest_timestep(training: Training) -> int | None:
    return _ONE_STEP_TIMESTEPS.get(str(training.distillation)) if training.distilled_steps == 1 else None


@lru_cache(4)
def _noise_levels(training: Training, aligned: tuple[float, ...]) -> NoiseLevels:
    betas = (training.beta_start, training.beta_end, training.beta_schedule, training.train_steps)
    levels = BetaLevels(*betas, training.zero_terminal_snr, aligned)
    top = _highest_timestep(training)
    return levels.up_to(top) if top and levels == BetaLevels(aligned=aligned) else levels
