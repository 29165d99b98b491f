"""The transformers as other programs hold and call them: by the names and shapes of a loaded module, with no file.

A family runs inside a host once it has a row in that host's table here.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np

from impasto.families.anima import Anima
from impasto.families.base import DenoiserShape
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.layer_map import by_last_layer, unstacked, with_parameter
from impasto.families.common.outline import Outline
from impasto.families.common.transformer import Grid, Transformer
from impasto.families.common.validate import Shapes, UnusableError
from impasto.families.flux.chroma import Chroma
from impasto.families.flux.flux1 import Flux1
from impasto.families.flux.flux2 import Flux2
from impasto.families.flux.flux3 import Flux3
from impasto.families.krea2 import Krea2
from impasto.families.parts import PartFinder, PartT, Wanted
from impasto.families.qwen_image import QwenImage
from impasto.families.qwen_image21 import QwenImage21
from impasto.families.registry import family_of_file
from impasto.families.sd3 import Sd3
from impasto.families.text import Encoding
from impasto.families.z_image import ZImage
from impasto.graph.builder import Rewrite
from impasto.graph.graph import Graph
from impasto.graph.values import Rate, Value
from impasto.models.anima import ADAPTER, MASK_CHANNELS, QUERY_TABLE
from impasto.models.transformer import ROTATIONS, Positions, grid_positions
from impasto.tensors.stored import Floats, Tensors


class _ComfyQwenImage(QwenImage):
    def positions(self, text_tokens: int, picture: Grid, *references: Grid) -> Positions:
        """ComfyUI centres an odd side one place further on, and places the text whatever the references' sizes."""
        text = max(picture) // 2 + np.arange(text_tokens)[:, None].repeat(3, 1)
        runs = ([range(-(side // 2), side - side // 2) for side in grid] for grid in (picture, *references))
        return np.concatenate([text, *(grid_positions(index, *run) for index, run in enumerate(runs))])


class _AdaptedAnima(Anima):
    """Hosts run Anima's adapter themselves, as a part of encoding the prompt, so the context is its result."""

    def denoiser(self, shape: DenoiserShape, rewrites: Sequence[Rewrite] = ()) -> Graph:
        graph = super().denoiser(shape, rewrites)
        *_, adapted = (op.out for op in graph.ops if op.out.name.startswith(f"{ADAPTER}."))
        context = Value("context", adapted.shape, rate=Rate.PROMPT)
        rest = graph.with_ops(op for op in graph.ops if op.out is not adapted)
        return rest.mapped(lambda value: context if value is adapted else value)

    def shapes(self) -> Shapes:
        return {name: shape for name, shape in super().shapes().items() if name != QUERY_TABLE}

    def conditioning(
        self, encodings: Sequence[Encoding], size: tuple[int, int], guidance: float, *, negative: bool
    ) -> Mapping[str, Floats]:
        no_padding = np.zeros((self.tokens_in(size), MASK_CHANNELS), np.float32)
        return {"context": encodings[0].hidden, "no_padding": no_padding, ROTATIONS: self.rotations(0, size)}

    def table_inputs(
        self, tensors: Tensors, encodings: Sequence[Encoding], size: tuple[int, int]
    ) -> Mapping[str, Floats]:
        return {}


class ReferenceMethod(NamedTuple):
    """One of ComfyUI's ways to place reference pictures."""

    variant: str  # the one that places them so
    most: int | None = None  # the pictures up to which it does


class Calling(NamedTuple):
    """How a host's class takes and gives what the family's graph does. The defaults are the commonest."""

    host_class: str = ""  # by default diffusers' own name
    timesteps: tuple[float, float] = (0, 1000)  # what the host's times 0 and 1 stand for
    rounds_time: bool = False  # whether it scales the time in the type of its activations
    negates: bool = False  # whether its output is minus the velocity
    takes_references: bool = False
    reference_methods: Mapping[str, ReferenceMethod] = {}
    ignored: tuple[str, ...] = ()  # arguments that do not change its output
    zeros: tuple[str, ...] = ()  # arguments that the graph takes to be 0
    prompt_part: str | None = None  # a child of the module that the host calls by itself, on the prompt
    subclass: Callable[..., Transformer[Any]] | None = None  # where it computes otherwise than the family's makers


Callings = Mapping[type[Transformer[Any]], Calling]

_FLUX = Calling(rounds_time=True, takes_references=True)
DIFFUSERS: Callings = {
    ZImage: Calling(timesteps=(1000, 0), negates=True),
    Flux1: _FLUX,
    Flux2: _FLUX,
    Flux3: _FLUX,
    Chroma: Calling(rounds_time=True),
    QwenImage: Calling(takes_references=True),
    QwenImage21: Calling(ignored=("img_mask", "kv_cache", "kv_cache_mode")),
    Krea2: Calling(),
    Anima: Calling(zeros=("padding_mask",), subclass=_AdaptedAnima),
    Sd3: Calling(timesteps=(0, 1)),
}
COMFYUI: Callings = {
    ZImage: Calling("NextDiT", ignored=("num_tokens", "clip_text_pooled")),
    Flux1: Calling(
        "Flux", reference_methods={"index": ReferenceMethod("kontext"), "offset": ReferenceMethod("kontext", 1)}
    ),
    Flux2: Calling("Flux", reference_methods={"index": ReferenceMethod("base")}),
    Chroma: Calling("Chroma", zeros=("guidance",)),
    QwenImage: Calling(
        "QwenImageTransformer2DModel",
        reference_methods={"index": ReferenceMethod("edit"), "index_timestep_zero": ReferenceMethod("edit-2511")},
        subclass=_ComfyQwenImage,
    ),
    Krea2: Calling("SingleStreamDiT"),
    Anima: Calling("Anima", prompt_part=ADAPTER, subclass=_AdaptedAnima),
    Sd3: Calling("OpenAISignatureMMDITWrapper", timesteps=(0, 1)),
}


@dataclass(frozen=True)
class RowRun:
    """A run of the rows of a host's tensor. It stands in for a file's tensor, of which families read only the shape."""

    key: str
    shape: tuple[int, ...]
    first: int = 0

    @property
    def size(self) -> int:
        return prod(self.shape)

    def split(self, counts: Sequence[int]) -> list["RowRun"]:
        firsts = accumulate(counts, initial=self.first)
        return [RowRun(self.key, (count, *self.shape[1:]), first) for count, first in zip(counts, firsts, strict=False)]


class HostedDenoiser(NamedTuple):
    architecture: Transformer[Any]  # with its published text encoders and VAE
    calling: Calling
    layers: Mapping[str, RowRun]  # by the graph's names, and in its shapes


class _NoParts(PartFinder):
    def given(self, wanted: Wanted[PartT]) -> None:
        return None

    def find(self, wanted: Wanted[PartT]) -> None:
        return None


def find_denoiser(
    callings: Callings, host_class: str, shapes: Shapes, settings: JsonConfig | None = None
) -> HostedDenoiser:
    """The transformer that a host's module is, from its class's name, its tensors' shapes and its diffusers config.

    A tensor that the result's `layers` do not mention is for the caller to judge.
    """
    if not (family := family_of_file(shapes)):
        raise UnusableError(f"Impasto does not know this kind of model ({host_class})")
    usual = cast("Transformer[Any]", next(iter(family.published.values()))[0])
    kind, calling = type(usual), callings.get(type(usual))
    if calling is None or host_class != (calling.host_class or kind.diffusers_class):
        raise UnusableError(f"Impasto does not know how this program runs {kind.title} ({host_class})")
    modules = {**kind.own_layers, **kind.diffusers_layers}
    tensors: Any = {with_parameter(key): RowRun(key, shape) for key, shape in shapes.items()}
    whole = by_last_layer(tensors, modules)
    architecture, _ = kind.assemble(kind.infer(Outline("transformer", whole), whole, settings), _NoParts())
    architecture = architecture.for_variant(architecture.possible_variants()[0])
    if calling.subclass:
        architecture = calling.subclass(
            **{each.name: getattr(architecture, each.name) for each in fields(architecture)}
        )
    needed = architecture.shapes()
    found: Any = unstacked(tensors, modules, needed)
    return HostedDenoiser(architecture, calling, {name: _fitted(architecture, name, found, needed) for name in needed})


def further_components() -> dict[str, str]:
    """The components of diffusers' pipelines that files count to the denoiser, with their tensors' prefix there."""
    return {name: prefix for kind in DIFFUSERS for name, prefix in kind.more_folders.items()}


def fixed_inputs(
    architecture: Transformer[Any], tensors: Tensors, text_tokens: int, grids: Sequence[Grid], guidance: float
) -> dict[str, Floats]:
    """One row of each input that follows from a call's sizes and guidance. "context" has only its shape.

    `grids` are the picture's, and then each reference picture's. `tensors` are the denoiser's.
    """
    side = architecture.patch * architecture.vae.scale
    size, *references = [(columns * side, rows * side) for rows, columns in grids]
    encodings = _blank_encodings(architecture, text_tokens)
    inputs = dict(architecture.conditioning(encodings, size, guidance, negative=False))
    inputs |= architecture.table_inputs(tensors, encodings, size)
    if references:
        inputs |= architecture.reference_tables(len(inputs["context"]), size, references)
    return inputs


@lru_cache(64)
def context_rows(architecture: Transformer[Any], text_tokens: int) -> int:
    """The rows of the graph's context for a host's of this many. The host has cut it, but the model may pad it."""
    size = (architecture.size_step,) * 2
    return len(
        architecture.conditioning(_blank_encodings(architecture, text_tokens), size, 0, negative=False)["context"]
    )


def _blank_encodings(architecture: Transformer[Any], text_tokens: int) -> list[Encoding]:
    """A host has joined its text encoders' results, so the last one stands for all."""
    nothing = np.empty((0, 0), np.float32)
    blank = np.broadcast_to(np.float32(0), (text_tokens, architecture.context_width))
    return [Encoding(each, nothing) for each in (*[nothing] * (len(architecture.encoders()) - 1), blank)]


def _fitted(architecture: Transformer[Any], name: str, found: Mapping[str, RowRun], needed: Shapes) -> RowRun:
    if name not in found:
        raise UnusableError(f"the model lacks {name}")
    rows, shape = found[name], needed[name]
    is_token = shape[1:] == (1,) and rows.size == shape[0]
    if not is_token and rows.shape not in (shape, architecture.stored_shape(name, shape)):
        raise UnusableError(f"{rows.key} has the shape {list(rows.shape)}")
    return replace(rows, shape=shape)
