"""The family seam: all that the rest of Impasto asks of a kind of model.

A `Family` recognises and reads files. What it finds there is an `Architecture`, which makes the networks' graphs and
their inputs. Nothing outside this package asks which family it has.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from impasto.backends.base import Array
from impasto.errors import RequestError
from impasto.families.common.lora_names import LoraLayer, LoraModules
from impasto.families.common.validate import Network
from impasto.families.latents import LatentFormat
from impasto.families.parts import Reading
from impasto.families.text import Encoding, TextEncoder, TokenizedPrompt
from impasto.families.training import Training
from impasto.graph.builder import Rewrite
from impasto.graph.graph import Graph
from impasto.models.config import VaeConfig
from impasto.models.qwen_vae import QwenVaeConfig, qwen_decoder, qwen_encoder
from impasto.models.vae import vae_decoder, vae_encoder
from impasto.sampling.levels import NoiseLevels
from impasto.tensors.files.tensor_file import TensorFile
from impasto.tensors.files.writing import TensorEntry
from impasto.tensors.stored import Floats, Tensors
from impasto.text.prompts import Embedding
from impasto.text.syntax import PromptSyntax

# The roles of a checkpoint's networks, as flags and reports name them. A transformer is "unet" too.
DENOISER, VAE = "unet", "vae"


def text_role(index: int) -> str:
    return f"text encoder {index + 1}"


class DenoiserShape(NamedTuple):
    images: int
    height: int  # in latent cells
    width: int
    tokens: int  # the rows of the prompt's context
    paired: bool = False  # whether each image has two rows in a row, its prompt's and its negative's
    f16: bool = False  # whether activations are float16, so that the large ones must be scaled down
    references: tuple[int, ...] = ()  # the tokens of each reference picture


class Defaults(NamedTuple):
    """The settings of a request that leaves them to the model."""

    steps: int = 20
    cfg_scale: float = 7
    sampler: str = "euler"
    scheduler: str = "normal"
    guidance: float | None = None  # None for a denoiser that is not told a guidance scale
    strength: float = 0.75  # of img2img


class SingleFile(NamedTuple):
    """A model as `impasto convert` writes it."""

    entries: list[TensorEntry]
    metadata: dict[str, str]
    notes: list[str]


@dataclass(frozen=True)
class Architecture(ABC):
    """The design and sizes of a model's networks. Nothing in it depends on the values of weights."""

    vae: VaeConfig

    family: ClassVar[str]  # as JSON and GGUF name it
    title: ClassVar[str]  # as messages name it
    overflows_f16: ClassVar[Collection[str]] = ()  # the roles whose activations pass float16's 65504
    prefers_bf16: ClassVar[bool] = False  # whether it runs in bfloat16 in place of float16, and wherever that is faster
    comes_in_parts: ClassVar[bool] = False  # whether other programs take its denoiser as a file by itself
    usual_tokens: ClassVar[tuple[int, int, int] | None] = None  # of a plain profile; None if it counts CLIP's chunks
    denoiser_title: ClassVar[str] = "UNet"  # as messages name it
    published_type: ClassVar[str] = "float16"  # the type of the weights that an architecture's name stands for
    takes_controlnets: ClassVar[bool] = False
    has_unet: ClassVar[bool] = False  # whether it takes IP-Adapters, PAG, FreeU and seamless tiling
    syntax: ClassVar[PromptSyntax] = PromptSyntax()  # as typed: no comments, AND or schedules

    @property
    @abstractmethod
    def key(self) -> str:
        """What engines are stored under: equal for equal denoisers, and the same in every release."""

    @property
    def is_inpainting(self) -> bool:
        """Whether the denoiser takes a mask and the masked picture's latent in channels after the noisy latent's."""
        return False

    def inpainting_input(self, latent: Floats, repainted: NDArray[np.bool_]) -> Floats:
        """Those further channels, from the masked picture's latent and the pixels that are repainted."""
        scale = self.vae.scale
        return np.concatenate([repainted[::scale, ::scale, None], latent], axis=-1, dtype=np.float32)

    @property
    def is_refiner(self) -> bool:
        """Whether the model is made only to finish another's pictures."""
        return False

    @property
    def embeds_cfg_scale(self) -> bool:
        """Whether guidance is distilled into the denoiser, which is told the scale and never sees a negative."""
        return False

    @abstractmethod
    def defaults(self, training: Training) -> Defaults: ...

    def as_variant(self, name: str) -> tuple[Architecture, Training]:
        """A published architecture as one of its variants has it."""
        raise RequestError(f"{self.title} has no variants to choose from. Drop --variant.")

    def peer_shift(self, training: Training, program: str) -> float | None:
        """The shift at which "ComfyUI" or "Forge" samples the model unless told otherwise, if that is not its own."""
        return None

    def possible_variants(self) -> Sequence[str]:
        """The models that the tensors could be, where several share them."""
        return ()

    def most_references(self, training: Training) -> int:
        """How many reference pictures the model takes."""
        return 0

    # The denoiser.

    @abstractmethod
    def denoiser(self, shape: DenoiserShape, rewrites: Sequence[Rewrite] = ()) -> Graph:
        """Its input "latent" comes from `pack`, and its output "prediction" goes to `unpack`.

        Every other input states its rate, and comes from `conditioning` or `timestep_inputs`.
        """

    def pack(self, latents: Array) -> Array:
        """Latents [images, height, width, c], on any device, in the form that the denoiser takes."""
        return latents

    def unpack(self, prediction: Array, height: int, width: int) -> Array:
        """The denoiser's output as [rows, height, width, c]."""
        return prediction

    def guided(self, sides: Sequence[tuple[float, Array]]) -> Sequence[tuple[float, Array]]:
        """The weights and predictions that are summed, given those of the prompt and, if it runs, the negative."""
        return sides

    def arrange_noise(self, drawn: Array) -> Array:
        """Noise [images, c, height, width] with channels last, each number where the model's own code would put it."""
        moved = drawn.swapaxes(1, 2).swapaxes(2, 3)
        return moved.reshape(-1).reshape(moved.shape)  # flattening puts it in this order in memory too

    @property
    def size_step(self) -> int:
        """What a picture's sides must be multiples of."""
        return max(8, self.vae.scale)

    @property
    @abstractmethod
    def context_width(self) -> int:
        """The channels of the prompt's context."""

    @abstractmethod
    def conditioning(
        self, encodings: Sequence[Encoding], size: tuple[int, int], guidance: float, *, negative: bool
    ) -> Mapping[str, Floats]:
        """One row of each input that changes with the job or the prompt.

        `size` is the width and height in pixels, and `guidance` the scale for a denoiser that is told one.
        """

    def table_inputs(
        self, tensors: Tensors, encodings: Sequence[Encoding], size: tuple[int, int]
    ) -> Mapping[str, Floats]:
        """As `conditioning`, for the inputs that the host looks up in the denoiser's own `tensors`."""
        return {}

    @abstractmethod
    def timestep_inputs(self, timesteps: Sequence[float]) -> Mapping[str, Floats]:
        """Each input that changes with the timestep, with a row for each of these."""

    def target_inputs(self, targets: Sequence[float]) -> Mapping[str, Floats]:
        """As `timestep_inputs`, for a denoiser that is also told the timestep at which each call's step ends."""
        return {}

    @abstractmethod
    def noise_levels(self, training: Training, size: tuple[int, int], steps: int) -> NoiseLevels:
        """The levels for a schedule of this many steps. `size` is the width and height in pixels."""

    # Prompts.

    @abstractmethod
    def tokenize(self, text: str, embeddings: Sequence[Embedding] = ()) -> TokenizedPrompt:
        """One text that `syntax` has made of a prompt. It holds no LoRA tags."""

    def tokenize_schedule(self, texts: Sequence[str], embeddings: Sequence[Embedding] = ()) -> list[TokenizedPrompt]:
        """Texts that take turns in one pass, all at one length. A `syntax` that has schedules needs padding here."""
        [text] = texts
        return [self.tokenize(text, embeddings)]

    @abstractmethod
    def encoders(self, clip_skip: int = 1) -> tuple[TextEncoder, ...]:
        """The text encoders, in the order of their roles."""

    @abstractmethod
    def context_rows(self, tokens: int) -> int:
        """The rows of context that a prompt of this many tokens gives."""

    def profile_chunks(self, rows: int) -> int:
        """How long a context of this many rows counts as when an engine is chosen: in tokens, or in chunks of them."""
        return rows

    @property
    def takes_references(self) -> bool:
        """Whether any model of this architecture takes reference pictures."""
        return False

    @property
    def max_clip_skip(self) -> int:
        return 12

    def clip_skip(self, asked: int) -> tuple[int, list[str]]:
        """The clip skip that takes effect, and notes."""
        return 1, [f"Clip skip has no effect on {self.title}."] * (asked > 1)

    @property
    def embedding_widths(self) -> tuple[int, ...]:
        """The widths of a textual inversion's vectors for each text encoder; none if the family takes none."""
        return ()

    # Latents and pixels.

    @property
    def latent_channels(self) -> int:
        """The channels of the latent that the denoiser was trained on. By default the usual VAE's."""
        return self.vae.latent_channels

    @abstractmethod
    def latent_format(self, training: Training) -> LatentFormat:
        """The format without what the VAE's own config and tensors add: see `LatentFormat.with_vae`."""

    def vae_misfit(self, vae: VaeConfig, training: Training) -> str | None:
        """Why a VAE cannot take the usual one's place, as the rest of a sentence that names it."""
        if vae.origin and self.vae.origin not in ("", vae.origin):
            return f"is {vae.origin}'s, which has the shapes of {self.vae.origin}'s but other latents"
        if vae.latent_channels != self.latent_channels:
            return f"has {vae.latent_channels} latent channels and this {self.title} model has {self.latent_channels}"
        if type(vae) is not type(self.vae):
            return f"is of another design than {self.title}'s"
        if vae.pixel_channels != self.vae.pixel_channels:
            return f"makes pixels of {vae.pixel_channels} channels, unlike {self.title}'s"
        if bool(vae.statistics_eps) != bool(self.vae.statistics_eps):
            return f"{'has' if vae.statistics_eps else 'lacks'} latent statistics (bn), unlike {self.title}'s"
        if self.vae.quant_convs and not vae.quant_convs and not vae.statistics_eps:
            return f"lacks the quant_conv layers of {self.title}'s"
        if vae.shift and not self.latent_format(training).shift:
            return f"has a shift_factor, unlike {self.title}'s"
        return None

    def decoder(self, height: int, width: int) -> Graph:
        """The VAE's decoder for one latent of this many cells."""
        if isinstance(self.vae, QwenVaeConfig):
            return qwen_decoder(self.vae, 1, height, width)
        return vae_decoder(self.vae, 1, height, width)

    def encoder(self, height: int, width: int) -> Graph:
        """The VAE's encoder for one picture whose latent has this many cells."""
        if isinstance(self.vae, QwenVaeConfig):
            return qwen_encoder(self.vae, 1, height * self.vae.scale, width * self.vae.scale)
        return vae_encoder(self.vae, 1, height * self.vae.scale, width * self.vae.scale)

    # Other files.

    @property
    def folder_names(self) -> Mapping[str, str]:
        """Each role's folder in diffusers' layout. LoRAs and `impasto inspect` use the same names."""
        encoders = {text_role(n): "text_encoder" + f"_{n + 1}" * (n > 0) for n in range(len(self.encoders()))}
        return {DENOISER: DENOISER, VAE: VAE, **encoders}

    def idle_tensors(self, role: str) -> Collection[str]:
        """The network's tensors that no job reads. They are held for other programs' sake, and may be damaged."""
        return ()

    @abstractmethod
    def lora_modules(self, role: str, tensor_names: tuple[str, ...]) -> LoraModules:
        """The network's layers for each name that LoRA files give a module."""

    @property
    def lora_title(self) -> str | None:
        """What `Family.lora_origin` calls the LoRAs that are made for this model; None if it has unusual sizes."""
        return self.title

    def lora_block_weigher(self, written: str, tensor_names: tuple[str, ...]) -> Callable[[str, str], float]:
        """A LoRA's weight for each role and tensor name, from a tag's `lbw`. `tensor_names` are the denoiser's."""
        raise RequestError(f"LoRA block weights are not supported for {self.title}. Remove {written[:100]}.")

    def lora_columns(self, tensor_name: str) -> int | None:
        """If a LoRA may cover only the first columns of this tensor of the denoiser, how many those are."""
        return None

    @property
    def control_input(self) -> str | None:
        """The denoiser's first matrix, if a control LoRA may double its inputs to take a picture's latent."""
        return None

    @property
    def needs_control(self) -> bool:
        """Whether the denoiser has those inputs already, and cannot do without a control picture."""
        return False

    def control_guidance(self, name: str) -> float | None:
        """The embedded guidance that suits the control LoRA of this name, where that is known."""
        return None

    def refiner_misfit(self, refiner: Architecture) -> str | None:
        """Why the other model cannot take over this one's sampling, as the rest of a sentence that names it."""
        return f"cannot refine a {self.title} model, which takes no refiner. Drop it."

    def single_file(self, tensors: Mapping[str, Tensors], training: Training, *, gguf: bool) -> SingleFile:
        """The networks that have tensors. Only a model that `comes_in_parts` may have some without."""
        raise RequestError(f"{self.title} models cannot be converted. Use the model's files as they are.")


@dataclass(frozen=True)
class ModelParts:
    """What a family finds in a file or folder, before the user's choice of VAE is applied."""

    layout: str  # such as "single file" or "diffusers folder"
    architecture: Architecture  # with the family's usual VAE
    training: Training
    tensors: Mapping[str, Tensors]  # by role, but for the VAE
    open_vae: Callable[[], Network[VaeConfig] | None]  # not called if the user names another, so it may be broken
    usual_vae: str  # where the VAE is published, for a model that has none
    notes: list[str]
    spare: Mapping[str, Tensors] = field(default_factory=dict)  # by role: see `Network.spare`


class Family(ABC):
    """Recognises and reads the files of related models. Each has a line in `registry`."""

    # The architectures that commands take by name, in place of a checkpoint.
    published: Mapping[str, tuple[Architecture, Training]]
    tokenizer_files: ClassVar[str]  # a pattern for the paths of those that `read_folder` reads

    @abstractmethod
    def claims_file(self, tensor_names: Collection[str]) -> bool: ...

    @abstractmethod
    def read_file(self, file: TensorFile, reading: Reading) -> ModelParts:
        """Read the header, and check every tensor's name and shape."""

    @abstractmethod
    def claims_folder(self, folder: Path) -> bool: ...

    @abstractmethod
    def read_folder(self, folder: Path, reading: Reading) -> ModelParts:
        """As `read_file`, for a folder in diffusers' layout."""

    @abstractmethod
    def network_folders(self, folder: Path) -> Sequence[str]:
        """The subfolders whose weights `read_folder` reads, judged from the configs. The hub fetches only these."""

    def lora_origin(self, layers: Sequence[LoraLayer]) -> str | None:
        """Which of the family's models a LoRA is for, if its layers show that."""
        return None
