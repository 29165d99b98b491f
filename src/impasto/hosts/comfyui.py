# mypy: disable-error-code="import-not-found"
"""Runs a ComfyUI model's UNet, through the wrappers that its ModelPatcher offers, and a VAE's decoder.

ComfyUI's memory manager is given a placeholder to load in the model's stead. So the model's weights stay on the CPU,
room is made for ours, and ours are freed when the manager evicts the placeholder.
"""

import copy
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary, ref

import comfy.lora
import comfy.model_management
import comfy.model_patcher
import torch
from comfy.patcher_extension import CallbacksMP, WrapperExecutor, WrappersMP
from torch import Tensor, nn

from impasto.graph.values import ITEM_BYTES, Precision
from impasto.hosts.adapter import Adapter
from impasto.hosts.ldm import LdmUNetTakeover, require_ldm_unet, require_unpatched
from impasto.hosts.ldm_decoder import LdmVaeTakeover
from impasto.hosts.placeholder import ImpastoMemory
from impasto.hosts.subclassing import extend, original_class
from impasto.hosts.tensors import HostPatch, UnsupportedError

_KEY = "impasto"
_log = logging.getLogger("impasto")

# The key is the host's module, which all clones share, so Impasto's memory is freed with that module.
_unet_takeovers: "WeakKeyDictionary[Any, _ComfyUNetTakeover]" = WeakKeyDictionary()
_vae_takeovers: "WeakKeyDictionary[Any, _ComfyVaeTakeover]" = WeakKeyDictionary()


def accelerated_model(patcher: Any, precision: str) -> Any:
    """A clone of the patcher whose UNet Impasto runs.

    LoRAs and patches may be added before or after: they are read when sampling starts.
    """
    clone = patcher.clone()
    for kind, wrapper in (
        (WrappersMP.PREPARE_SAMPLING, partial(_prepare, precision)),
        (WrappersMP.DIFFUSION_MODEL, _forward),
    ):
        clone.remove_wrappers_with_key(kind, _KEY)
        clone.add_wrapper_with_key(kind, _KEY, partial(_run_innermost, wrapper))
    clone.remove_callbacks_with_key(CallbacksMP.ON_CLEANUP, _KEY)
    clone.add_callback_with_key(CallbacksMP.ON_CLEANUP, _KEY, _end_job)
    return clone


def accelerated_vae(vae: Any) -> Any:
    """A copy of the VAE that Impasto decodes for. Encoding and tiled decoding are still ComfyUI's."""
    clone = copy.copy(vae)
    extend(clone, _AcceleratedDecoding)
    return clone


def compute_dtype(patcher: Any) -> Any:
    """The torch type that ComfyUI computes in: the weights' own, unless it casts them as it goes."""
    return patcher.get_model_object("manual_cast_dtype") or patcher.model_dtype()


class _ComfyUNetTakeover(LdmUNetTakeover):
    def __init__(self, patcher: Any, precision: str) -> None:
        super().__init__(_adapter(precision))
        self.placeholder = _placeholder(patcher, self.adapter)
        # The running job's patcher. The reference is weak, because ComfyUI does not end every job that fails.
        self.job: Callable[[], Any] | None = None
        self.is_first_call = True
        self.noise_shape: tuple[int, ...] = ()

    def start_job(self, patcher: Any, module: nn.Module, conds: Any) -> None:
        self.begin()
        self.job, self.is_first_call = None, True
        self._patches, self._backup = patcher.patches, patcher.backup
        with self.declining():
            _require_only_weights_changed(patcher, conds)
            self.refresh(module, patcher.load_device, patcher.patches_uuid)
        del self._patches, self._backup

    def source(self, name: str, weight: Tensor) -> tuple[Tensor, HostPatch | None]:
        key = f"diffusion_model.{name}"
        if key in self._backup:  # some clone's LoRAs are merged into `weight`
            weight = self._backup[key].weight
        if not (patches := list(self._patches.get(key, ()))):
            return weight, None
        return weight, HostPatch([*map(id, patches)], lambda base: comfy.lora.calculate_weight(patches, base, key))

    def load_for(self, patcher: Any, module: nn.Module, load: Callable[[Any], Any]) -> Any:
        """Call `load` on the placeholder, lending it all that ComfyUI would load for `patcher` beside the weights."""
        placeholder = self.placeholder
        if not placeholder.size:
            width = ITEM_BYTES.get(cast(Precision, self.adapter.precision)) or compute_dtype(patcher).itemsize
            placeholder.size = width * sum(weight.numel() for weight in module.parameters())
        placeholder.model.model_loaded_weight_memory = placeholder.size if self.adapter.held_bytes else 0
        own = placeholder.model_options, placeholder.additional_models
        placeholder.model_options, placeholder.additional_models = patcher.model_options, patcher.additional_models
        try:
            return load(placeholder)
        finally:  # the patcher's options may refer to the model, which would then never be freed
            placeholder.model_options, placeholder.additional_models = own


class _ComfyVaeTakeover(LdmVaeTakeover):
    def __init__(self, patcher: Any) -> None:
        super().__init__(_adapter("auto"))
        self._placeholder = _placeholder(patcher, self.adapter)

    def make_room(self, nbytes: int) -> None:
        comfy.model_management.load_models_gpu([self._placeholder], memory_required=nbytes)


class _AcceleratedDecoding:
    """A mixin for the VAE's class, so that a node that copies the VAE and alters the copy gets that copy decoded."""

    def decode(self: Any, latent: Tensor, *more: Any, **options: Any) -> Any:
        module = self.first_stage_model
        if module not in _vae_takeovers:
            _vae_takeovers[module] = _ComfyVaeTakeover(self.patcher)
        takeover = _vae_takeovers[module]
        if self.patcher.patches or self.patcher.object_patches:
            takeover.begin()
            takeover.decline("another node has patched it")
        elif (pixels := takeover.decode(module, latent, self.device, self.vae_dtype, takeover.make_room)) is not None:
            return self.process_output(pixels.to(self.output_device).float()).movedim(1, -1)
        return original_class(self).decode(self, latent, *more, **options)


def _adapter(precision: str) -> Adapter:
    say, warn = partial(_log.info, "Impasto: %s"), partial(_log.warning, "Impasto: %s")
    return Adapter(precision, say, warn, lambda profile: f"give the Build Engines node the profile {profile.spec()}")


def _placeholder(patcher: Any, adapter: Adapter) -> Any:
    placeholder = comfy.model_patcher.ModelPatcher(
        ImpastoMemory(model=patcher.model), patcher.load_device, patcher.offload_device
    )
    placeholder.add_callback(CallbacksMP.ON_DETACH, lambda _, evicted: adapter.release() if evicted else None)
    return placeholder


def _run_innermost(wrapper: Callable[..., Any], executor: Any, *arguments: Any, **options: Any) -> Any:
    """Run `wrapper` inside all others, even those added later, because it replaces the wrapped function."""
    last, later = partial(wrapper, executor), executor.wrappers[executor.idx + 1 :]
    return WrapperExecutor.new_class_executor(last, executor.class_obj, later).execute(*arguments, **options)


def _prepare(precision: str, executor: Any, patcher: Any, shape: Any, conds: Any, *more: Any, **options: Any) -> Any:
    """Wraps ComfyUI's preparation for sampling, to load the placeholder in place of the model's weights."""

    def load(loaded: Any) -> Any:
        return executor.original(loaded, shape, conds, *more, **options)

    model, module = patcher.model, patcher.get_model_object("diffusion_model")
    if module not in _unet_takeovers or _unet_takeovers[module].adapter.precision != precision:
        _unet_takeovers[module] = _ComfyUNetTakeover(patcher, precision)
    takeover = _unet_takeovers[module]
    takeover.start_job(patcher, module, conds)
    if takeover.declined:
        return load(patcher)

    entries = comfy.model_management.current_loaded_models
    for index in reversed(range(len(entries))):
        if patcher.is_clone(entries[index].model):
            entries.pop(index).model_unload()
    patcher.unpatch_model(unpatch_weights=False)
    patcher.patch_model(load_weights=False)
    _, *rest = takeover.load_for(patcher, module, load)
    for part in model.children():
        if part is not module:
            part.to(patcher.load_device)  # the table of noise levels
    takeover.job, takeover.noise_shape = ref(patcher), tuple(shape)
    return (model, *rest)


def _require_only_weights_changed(patcher: Any, conds: Any) -> None:
    require_unpatched(patcher.model_options.get("transformer_options", {}))
    if patcher.hook_patches or patcher.weight_wrapper_patches:
        raise UnsupportedError("its weights change during sampling (hooks)")
    replaced = [name for name in patcher.object_patches if name.startswith("diffusion_model")]
    if replaced or patcher.injections or "torch_compile_kwargs" in patcher.model_options:
        raise UnsupportedError("another node has replaced a part of it")
    if patcher.additional_models.get("multigpu"):
        raise UnsupportedError("it is shared among several cards")
    for cond in (cond for group in conds.values() for cond in group):
        control = cond.get("control")
        while control is not None:
            if type(control).__name__ == "ControlLora":
                raise UnsupportedError("a Control-LoRA borrows its weights")
            control = control.previous_controlnet


def _end_job(patcher: Any) -> None:
    if takeover := _unet_takeovers.get(patcher.get_model_object("diffusion_model")):
        takeover.job = None


def _forward(
    executor: Any,
    x: Tensor,
    timesteps: Any = None,
    context: Any = None,
    y: Any = None,
    control: Any = None,
    transformer_options: Any = None,
    **more: Any,
) -> Any:
    """Wraps the UNet's forward. If Impasto declines in mid-job, the host's weights are loaded and it carries on."""
    module, transformer_options = executor.class_obj, transformer_options or {}
    takeover = _unet_takeovers.get(module)
    if takeover and takeover.job and not takeover.declined and (patcher := takeover.job()) is not None:

        def work() -> Tensor:
            require_unpatched(transformer_options)
            if takeover.is_first_call:
                takeover.is_first_call = False
                require_ldm_unet(module)  # some nodes hook layers only once sampling has begun
            equal_halves = _has_equal_halves(patcher, takeover.noise_shape, x, transformer_options)
            return takeover.predict(x, timesteps, context, y, control, x.dtype, equal_halves=equal_halves)

        if (result := takeover.attempt(module, work)) is not None:
            return result
        in_use = comfy.model_management.loaded_models(only_currently_used=True)
        comfy.model_management.load_models_gpu(
            [patcher, *(other for other in in_use if other not in (None, takeover.placeholder))],
            memory_required=patcher.memory_required(torch.Size(x.shape)),
        )
    return executor.original(x, timesteps, context, y, control, transformer_options, **more)


def _has_equal_halves(patcher: Any, noise_shape: tuple[int, ...], x: Tensor, options: Any) -> bool:
    """Whether `x` is sure to be one latent twice. Comparing its halves would wait for the card.

    ComfyUI repeats the latent for each prompt. An area or an inpainting model's further channels change its shape.
    """
    wrappers = options.get("wrappers", {})
    between = {key for kind in (WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL) for key in wrappers.get(kind, ())}
    return (
        len(options.get("cond_or_uncond", ())) == 2
        and x.shape == (2 * noise_shape[0], *noise_shape[1:])
        and between <= {_KEY}
        and "model_function_wrapper" not in patcher.model_options
        and patcher.object_patches.keys() <= {"model_sampling", "manual_cast_dtype"}
    )
