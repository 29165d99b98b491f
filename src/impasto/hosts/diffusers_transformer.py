"""diffusers' transformers with Impasto behind them. Their arguments are told apart by name, whatever the family."""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn

from impasto.errors import ModelError
from impasto.families.base import Architecture
from impasto.families.common.transformer import Grid, Transformer
from impasto.families.common.validate import Shapes
from impasto.families.hosted import DIFFUSERS, Calling, further_components
from impasto.hosts.adapter import Adapter
from impasto.hosts.diffusers_networks import AcceleratedModule, DiffusersTakeover, takeovers
from impasto.hosts.diffusers_weights import settings_of, without_adapters
from impasto.hosts.quantised import shape_of
from impasto.hosts.subclassing import original_class
from impasto.hosts.tensors import UnsupportedError
from impasto.hosts.transformer import (
    find_transformer,
    guidance_of,
    read_transformer,
    require_understood,
    take_zeros,
    timesteps_of,
)
from impasto.hosts.transformer_ports import TransformerInputs
from impasto.tensors.stored import Tensors

# Each argument's usual name, for the other names that some transformers give it.
_USUAL_NAMES = {
    "x": "hidden_states",
    "t": "timestep",
    "cap_feats": "encoder_hidden_states",
    "joint_attention_kwargs": "attention_kwargs",
    "encoder_attention_mask": "attention_mask",
    "encoder_hidden_states_mask": "attention_mask",
}
_CACHE = ("kv_cache", "kv_cache_mode")


def transformer_architecture(pipe: Any) -> Transformer[Any]:
    module = pipe.transformer
    shapes = {**_shapes(module), **further_shapes(pipe)}
    try:
        return find_transformer(DIFFUSERS, module, shapes, settings_of(module, "transformer")).architecture
    except UnsupportedError as error:
        raise ModelError(f"The pipeline's transformer cannot be accelerated, because {error}.") from None


def further_shapes(pipe: Any) -> Shapes:
    components = ((getattr(pipe, name, None), prefix) for name, prefix in further_components().items())
    return {prefix + name: shape for each, prefix in components if each for name, shape in _shapes(each).items()}


def _shapes(module: Any) -> Shapes:
    return {name: shape_of(weight) for name, weight in without_adapters(module).items()}


class DiffusersTransformerTakeover(DiffusersTakeover):
    title = "transformer"
    architecture: Transformer[Any]
    calling: Calling

    def __init__(self, adapter: Adapter, architecture: Architecture, module: Any, further: Shapes) -> None:
        super().__init__(adapter, architecture, module)
        self._further = further
        self.has_skipped_cache = False  # whether Impasto has made a call in which diffusers would have filled a cache

    def begin(self) -> None:
        super().begin()
        self.has_skipped_cache = False

    def read(self, module: nn.Module, device: torch.device) -> Tensors:
        """The sizes are read again too, since a control LoRA gives the model more inputs."""
        settings = settings_of(module, "transformer")
        found, tensors = read_transformer(DIFFUSERS, module, self.weights(module, device), settings, self._further)
        self.architecture, self.calling = replace(found.architecture, vae=self.architecture.vae), found.calling
        return tensors

    def predict(self, given: dict[str, Any]) -> Any:
        """The sample, in the form of the hidden states. `given` are the arguments, under their usual names."""
        architecture, states = self.architecture, given.pop("hidden_states")
        cells = _as_cells(states)
        if cells is None:
            tokens, grids = states, _grids(architecture, given)
        else:
            tokens, grids = architecture.pack(cells), (architecture.grid(_pixels(architecture, cells)),)
        inputs = _inputs(architecture, self.calling, tokens, grids, given)
        prediction = self.adapter.transform(inputs)
        if cells is None:  # pipelines drop what is predicted for reference pictures, so the graph leaves it out
            spare = tokens.shape[1] - prediction.shape[1]
            return nn.functional.pad(prediction, (0, 0, 0, spare)) if spare else prediction
        sample = architecture.unpack(prediction, *cells.shape[1:3]).movedim(-1, 1)
        sample = -sample if self.calling.negates else sample
        return (
            list(sample[:, :, None]) if isinstance(states, list) else sample.reshape(len(sample), -1, *states.shape[2:])
        )


class AcceleratedTransformer(AcceleratedModule):
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        takeover, original = cast(DiffusersTransformerTakeover, takeovers[self]), original_class(self).forward
        named = _named(original, (self, *arguments), options)
        given = {_USUAL_NAMES.get(name, name): value for name, value in named.items()}
        as_tuple, extra = not given.pop("return_dict", True), dict(given.pop("attention_kwargs", None) or {})
        scale, first = extra.pop("scale", 1.0), given["hidden_states"]
        while isinstance(first, list):
            first = first[0]
        sample = takeover.run(self, first, scale, lambda: takeover.predict(given | extra))
        if sample is None:
            uncached = {name: value for name, value in named.items() if name not in _CACHE}
            return original(self, **(uncached if takeover.has_skipped_cache else named))
        takeover.has_skipped_cache |= not named.keys().isdisjoint(_CACHE)
        return (sample,) if as_tuple else Transformer2DModelOutput(sample=sample)


_signature = cache(inspect.signature)


def _named(forward: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, without the module and those that have their default."""
    signature = _signature(forward)
    _, *bound = signature.bind(*arguments, **options).arguments.items()
    return {name: value for name, value in bound if value is not signature.parameters[name].default}


def _as_cells(states: Any) -> Tensor | None:
    """Hidden states as [rows, height, width, channels], or None if they are tokens already."""
    if isinstance(states, list):
        if not isinstance(states[0], Tensor) or {each.shape for each in states} != {states[0].shape}:
            raise UnsupportedError("its latents are not single pictures of one size")
        states = torch.stack(states)
    if states.ndim == 5:
        if states.shape[2] != 1:
            raise UnsupportedError(f"its latents have {states.shape[2]} frames")
        states = states[:, :, 0]
    return states.movedim(1, -1) if states.ndim == 4 else None


def _pixels(architecture: Transformer[Any], cells: Tensor) -> tuple[int, int]:
    _, height, width, _ = cells.shape
    if height % architecture.patch or width % architecture.patch:
        raise UnsupportedError(f"a latent of {width}x{height} does not divide into tokens")
    return width * architecture.vae.scale, height * architecture.vae.scale


def _grids(architecture: Transformer[Any], given: dict[str, Any]) -> tuple[Grid, ...]:
    """The picture's grid and each reference picture's, from the arguments that place tokens, which are taken."""
    if (shapes := given.pop("img_shapes", None)) is not None:
        own = shapes[0] if isinstance(shapes[0], list) else [shapes[0]]
        if any(each != shapes[0] for each in shapes) or any(frames != 1 for frames, _, _ in own):
            raise UnsupportedError("its latents are not single pictures of one size")
        return tuple((rows, columns) for _, rows, columns in own)
    runs = [given.pop(name) for name in ("position_ids", "txt_ids", "img_ids", "image_cond_ids") if name in given]
    ids = torch.cat(runs, -2).float().cpu().numpy()
    ids, text = ids.reshape(-1, *ids.shape[-2:]), given["encoder_hidden_states"].shape[1]
    # Each picture starts at row and column 0.
    pictures = np.split(ids[0, text:], np.flatnonzero(~ids[0, text:, 1:3].any(1))[1:])
    grids = tuple((len(each) // (columns := max(1, int((each[:, 1] == 0).sum()))), columns) for each in pictures)
    expected = architecture.positions(text, *grids)
    if expected.shape != ids.shape[1:] or (expected != ids).any():
        raise UnsupportedError("its tokens are not in their usual places")
    return grids


def _inputs(
    architecture: Transformer[Any], calling: Calling, tokens: Tensor, grids: tuple[Grid, ...], given: dict[str, Any]
) -> TransformerInputs:
    if grids[1:] and not calling.takes_references:
        raise UnsupportedError(f"{architecture.title} is given reference pictures")
    take_zeros(given, calling)
    count, targets = math.prod(grids[0]), given.pop("target_timestep", None)
    inputs = TransformerInputs(
        architecture,
        grids,
        tokens[:, :count],
        timesteps_of(given.pop("timestep"), calling, tokens),
        _unmasked(architecture, given.pop("encoder_hidden_states"), given.pop("attention_mask", None), grids[0]),
        given.pop("pooled_projections", None),
        guidance_of(given.pop("guidance", None), tokens),
        given.pop("image_cond_hidden_states", tokens[:, count:]) if grids[1:] else None,
        None if targets is None else timesteps_of(targets, calling, tokens),
    )
    require_understood(given, calling.ignored)
    return inputs


def _unmasked(architecture: Transformer[Any], context: Any, mask: Tensor | None, grid: Grid) -> Any:
    """Each row's context without its masked tokens, which is the same if that moves no token to another place."""
    if isinstance(context, Tensor):
        context = context.flatten(2)  # some keep the text encoder's states on an axis of their own
    if mask is None or mask.all():
        return context
    count = context.shape[1]
    if mask.ndim != 2 or not mask[:, count:].all():
        raise UnsupportedError("its attention mask covers more than the prompt")
    if mask.is_floating_point():
        raise UnsupportedError("its attention mask is of floats, which diffusers adds to the scores")
    kept, places = mask[:, :count].bool().cpu(), architecture.positions(count, grid)[:count]
    if not all(row.any() and np.array_equal(places[row], places[: row.sum()]) for row in kept.numpy()):
        raise UnsupportedError("its attention mask has gaps")
    return [tokens[row.nonzero()[:, 0].to(tokens.device)] for tokens, row in zip(context, kept, strict=True)]
