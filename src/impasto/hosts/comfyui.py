# mypy: disable-error-code="import-not-found"
"""Runs a ComfyUI model's UNet, through the wrappers that its ModelPatcher offers, and a VAE's decoder.

ComfyUI's memory manager is given a placeholder to load in the model's stead. So the model's weights stay on the CPU,
room is made for ours, and ours are freed when the manager evicts the placeholder.
"""

import copy
import logging
import weakref
from functools import partial
from typing import Any

import comfy.lora
import comfy.model_management
import comfy.model_patcher
import torch
from comfy.patcher_extension import CallbacksMP, WrapperExecutor, WrappersMP
from torch import Tensor, nn

from impasto.hosts.adapter import Adapter
from impasto.hosts.ldm import LdmStandIn, require_unpatched
from impasto.hosts.ldm_decoder import LdmDecoder
from impasto.hosts.tensors import Change, UnsupportedError

_KEY = "impasto"
_log = logging.getLogger("impasto")


def accelerated(patcher: Any, precision: str) -> Any:
    """A clone. LoRAs and patches may be added before or after: they are looked at when sampling starts."""
    clone = patcher.clone()
    for kind, wrapper in (
        (WrappersMP.PREPARE_SAMPLING, partial(_prepare, precision)),
        (WrappersMP.DIFFUSION_MODEL, _call),
    ):
        clone.remove_wrappers_with_key(kind, _KEY)
        clone.add_wrapper_with_key(kind, _KEY, wrapper)
    clone.remove_callbacks_with_key(CallbacksMP.ON_CLEANUP, _KEY)
    clone.add_callback_with_key(CallbacksMP.ON_CLEANUP, _KEY, _finish)
    return clone


def with_our_decoder(vae: Any) -> Any:
    """A copy. Encoding and tiled decoding are still ComfyUI's."""
    seat, clone = LdmDecoder(_adapter("auto")), copy.copy(vae)
    placeholder = _placeholder(vae.patcher, seat.adapter, 0)

    def make_room(nbytes: int) -> None:
        comfy.model_management.load_models_gpu([placeholder], memory_required=nbytes)

    def decode(latent: Tensor, *more: Any, **options: Any) -> Any:
        pixels = seat.decode(vae.first_stage_model, latent, vae.device, vae.vae_dtype, make_room)
        if pixels is None:
            return vae.decode(latent, *more, **options)
        return vae.process_output(pixels.to(vae.output_device).float()).movedim(1, -1)

    clone.decode = decode
    return clone


def _adapter(precision: str) -> Adapter:
    return Adapter(precision, partial(_log.info, "Impasto: %s"), partial(_log.warning, "Impasto: %s"))


def _placeholder(patcher: Any, adapter: Adapter, size: int) -> Any:
    made = comfy.model_patcher.ModelPatcher(
        ImpastoMemory(patcher.model), patcher.load_device, patcher.offload_device, size
    )
    made.add_callback(CallbacksMP.ON_DETACH, lambda _, evicted: adapter.release() if evicted else None)
    return made


class ImpastoMemory(nn.Module):
    """Has no weights, and answers what ComfyUI asks of a model as it makes room."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = weakref.ref(model)

    def __getattr__(self, name: str) -> Any:
        if name in ("get_dtype", "memory_required", "extra_conds_shapes"):
            return getattr(self._model(), name)
        return super().__getattr__(name)


class _Seat(LdmStandIn):
    def __init__(self, patcher: Any, precision: str) -> None:
        super().__init__(_adapter(precision))
        self.patcher: Any = None  # during a job
        size = sum(weight.numel() * max(2, weight.element_size()) for weight in patcher.model.parameters())
        self.placeholder = _placeholder(patcher, self.adapter, size)

    def source(self, name: str, weight: Tensor) -> tuple[Tensor, Change | None]:
        key = f"diffusion_model.{name}"
        if key in self.patcher.backup:  # some clone's LoRAs are merged into `weight`
            weight = self.patcher.backup[key].weight
        if not (patches := list(self.patcher.patches.get(key, ()))):
            return weight, None
        return weight, Change([*map(id, patches)], lambda base: comfy.lora.calculate_weight(patches, base, key))


_seats: "weakref.WeakKeyDictionary[Any, _Seat]" = weakref.WeakKeyDictionary()  # by UNet, which all clones share


def _prepare(precision: str, executor: Any, patcher: Any, noise_shape: Any, conds: Any, **options: Any) -> Any:
    model, module = patcher.model, patcher.get_model_object("diffusion_model")
    if module not in _seats or _seats[module].adapter.precision != precision:
        _seats[module] = _Seat(patcher, precision)
    seat = _seats[module]
    seat.begin()
    try:
        seat.patcher = patcher
        with seat.declining():
            _require_only_weights_changed(patcher, conds)
            seat.refresh(module, patcher.load_device, patcher.patches_uuid)
    finally:
        seat.patcher = None
    if seat.declined:
        return executor(patcher, noise_shape, conds, **options)

    loaded = comfy.model_management.current_loaded_models
    for index in reversed(range(len(loaded))):
        if patcher.is_clone(loaded[index].model):
            loaded.pop(index).model_unload()
    patcher.unpatch_model(unpatch_weights=False)
    patcher.patch_model(load_weights=False)
    placeholder = seat.placeholder
    placeholder.additional_models = patcher.additional_models
    placeholder.model.model_loaded_weight_memory = placeholder.size if seat.adapter.held_bytes else 0
    _, *rest = executor(placeholder, noise_shape, conds, **options)
    for part in model.children():
        if part is not module:
            part.to(patcher.load_device)  # the table of noise levels
    seat.patcher = patcher
    return (model, *rest)


def _require_only_weights_changed(patcher: Any, conds: Any) -> None:
    require_unpatched(patcher.model_options.get("transformer_options", {}))
    if patcher.hook_patches or patcher.weight_wrapper_patches:
        raise UnsupportedError("its weights change during sampling (hooks)")
    replaced = [name for name in patcher.object_patches if name.startswith("diffusion_model")]
    if replaced or patcher.injections or "torch_compile_kwargs" in patcher.model_options:
        raise UnsupportedError("another node has replaced a part of it")
    for cond in (cond for group in conds.values() for cond in group):
        control = cond.get("control")
        while control is not None:
            if type(control).__name__ == "ControlLora":
                raise UnsupportedError("a Control-LoRA borrows its weights")
            control = control.previous_controlnet


def _finish(patcher: Any) -> None:
    if seat := _seats.get(patcher.model.diffusion_model):
        seat.patcher = None


def _call(executor: Any, *arguments: Any, **options: Any) -> Any:
    """Wrappers that were added after ours still come first, since ours ends the chain."""
    last = partial(_forward, executor.class_obj, executor.original)
    later = executor.wrappers[executor.idx + 1 :]
    return WrapperExecutor.new_class_executor(last, executor.class_obj, later).execute(*arguments, **options)


def _forward(
    module: nn.Module,
    own: Any,
    x: Tensor,
    timesteps: Any = None,
    context: Any = None,
    y: Any = None,
    control: Any = None,
    transformer_options: Any = None,
    **more: Any,
) -> Any:
    seat, transformer_options = _seats.get(module), transformer_options or {}
    if seat and seat.patcher is not None and not seat.declined:

        def work() -> Tensor:
            require_unpatched(transformer_options)
            return seat.predict(x, timesteps, context, y, control, x.dtype)

        if (result := seat.attempt(module, work)) is not None:
            return result
        in_use = comfy.model_management.loaded_models(only_currently_used=True)
        comfy.model_management.load_models_gpu(
            [seat.patcher, *(other for other in in_use if other is not seat.placeholder)],
            memory_required=seat.patcher.memory_required(torch.Size(x.shape)),
        )
    return own(x, timesteps, context, y, control, transformer_options, **more)
