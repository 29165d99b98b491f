# mypy: disable-error-code="import-not-found"
"""Runs a ComfyUI model's denoiser, through the wrappers that its ModelPatcher offers, and a VAE's decoder.

ComfyUI's memory manager is given a placeholder to load in the model's stead. So the model's weights stay on the CPU,
room is made for ours, and ours are freed when the manager evicts the placeholder.
"""

import copy
import inspect
import logging
from abc import abstractmethod
from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast
from weakref import WeakKeyDictionary, ref

import comfy.lora
import comfy.model_management
import comfy.model_patcher
import torch
from comfy.patcher_extension import CallbacksMP, WrapperExecutor, WrappersMP
from torch import Tensor, nn

from impasto._units import format_need, format_room
from impasto.families.base import Architecture
from impasto.hosts.adapter import Adapter
from impasto.hosts.comfyui_loras import plain_loras
from impasto.hosts.comfyui_patches import ComfyAdditions, require_recognised
from impasto.hosts.comfyui_transformers import ComfyTransformerTakeover, prompt_part_of
from impasto.hosts.layers import with_forward
from impasto.hosts.ldm import LdmUNetTakeover, require_ldm_unet, require_unpatched
from impasto.hosts.ldm_decoder import LdmVaeTakeover
from impasto.hosts.placeholder import ImpastoMemory
from impasto.hosts.quantised import shape_of
from impasto.hosts.subclassing import extend, original_class
from impasto.hosts.takeover import Takeover
from impasto.hosts.tensors import HostPatch, UnsupportedError
from impasto.hosts.versions import unknown_host

_KEY = "impasto"
_log = logging.getLogger("impasto")
_unknown_parts: list[str] = []  # once a job has met one, ComfyUI runs all jobs itself

# The key is the host's module, which all clones share, so Impasto's memory is freed with that module.
_unet_takeovers: "WeakKeyDictionary[Any, _ComfyDenoiser]" = WeakKeyDictionary()
_vae_takeovers: "WeakKeyDictionary[Any, _ComfyVaeTakeover]" = WeakKeyDictionary()


def accelerated_model(patcher: Any, precision: str, attention: str) -> Any:
    """A clone of the patcher whose UNet or transformer Impasto runs.

    LoRAs and patches may be added before or after: they are read when sampling starts.
    """
    clone = patcher.clone()
    wrappers: dict[str, Callable[..., Any]] = {WrappersMP.PREPARE_SAMPLING: partial(_prepare, precision, attention)}
    wrappers[WrappersMP.DIFFUSION_MODEL] = _forward
    if not hasattr(module := patcher.get_model_object("diffusion_model"), "_forward"):
        wrappers[WrappersMP.APPLY_MODEL] = _apply_unwrapped
    if prompt_part_of(module) is not None:
        wrappers[WrappersMP.OUTER_SAMPLE] = _sample_with_prompt_part
    for kind, wrapper in wrappers.items():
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


def architecture_of_model(patcher: Any) -> Architecture:
    module = patcher.get_model_object("diffusion_model")
    reader = (LdmUNetTakeover if _is_unet(module) else ComfyTransformerTakeover)(_adapter("auto"))
    reader.read(module, patcher.load_device)
    return reader.architecture


def compute_dtype(patcher: Any) -> Any:
    """The torch type that ComfyUI computes in: the weights' own, unless it casts them as it goes."""
    return patcher.get_model_object("manual_cast_dtype") or patcher.model_dtype()


class _ComfyDenoiser(Takeover):
    """What a UNet and a transformer share: the job, ComfyUI's LoRAs, and the placeholder."""

    def __init__(self, patcher: Any, precision: str) -> None:
        super().__init__(_adapter(precision))
        self.placeholder = _placeholder(patcher, self.adapter)
        # The running job's patcher. The reference is weak, because ComfyUI does not end every job that fails.
        self.job: Callable[[], Any] | None = None
        self.is_first_call = True
        self.noise_shape: tuple[int, ...] = ()

    @abstractmethod
    def run(self, patcher: Any, module: nn.Module, x: Tensor, times: Tensor, arguments: dict[str, Any]) -> Tensor:
        """The module's output. `arguments` are the rest of its forward's, by name."""

    def require_understood(self, options: Any) -> None:
        """Refuse a job whose transformer_options patch the model in a way that Impasto cannot."""
        require_unpatched(options)

    def start_job(self, patcher: Any, module: nn.Module, conds: Any) -> None:
        """Take the job, and have ComfyUI unload its own copy, unless there is a reason to decline."""
        self.begin()
        self.end_job()
        self.is_first_call, self.widened = True, compute_dtype(patcher)
        self._patches, self._backup = patcher.patches, patcher.backup
        settings = (patcher.patches_uuid, self.widened)
        with self.declining():
            self.require_understood(patcher.model_options.get("transformer_options", {}))
            _require_only_weights_changed(patcher, conds)
            self.refresh(module, patcher.load_device, settings)
            _require_room(patcher.load_device, least := self.adapter.least_weights_bytes(self.widened))
            self.placeholder.size = max(least, self.adapter.held_bytes)
            if _unload_clones(patcher):  # that replaces some tensors, and the old ones may be the card's
                self.forget_weights()
                self.refresh(module, patcher.load_device, settings)
        del self._patches, self._backup

    def end_job(self) -> None:
        self.job = None

    def free_memory(self, module: nn.Module, nbytes: int) -> None:
        """ComfyUI made room by an estimate. What the job does not use may go too."""
        super().free_memory(module, nbytes)
        management = comfy.model_management
        in_use = [entry for entry in management.current_loaded_models if entry.currently_used]
        management.free_memory(nbytes + management.minimum_inference_memory(), self.placeholder.load_device, in_use)

    def source(self, name: str, weight: Tensor) -> tuple[Tensor, HostPatch | None]:
        key = f"diffusion_model.{name}"
        if key in self._backup:  # some clone's LoRAs are merged into `weight`
            weight = self._backup[key].weight
        if not (patches := list(self._patches.get(key, ()))):
            return weight, None
        terms = partial(plain_loras, patches, shape_of(weight))
        return weight, HostPatch([*map(id, patches)], lambda w: comfy.lora.calculate_weight(patches, w, key), terms)

    def load_for(self, patcher: Any, load: Callable[[Any], Any]) -> Any:
        """Call `load` on the placeholder, lending it all that ComfyUI would load for `patcher` beside the weights."""
        placeholder = self.placeholder
        placeholder.model.model_loaded_weight_memory = placeholder.size if self.adapter.held_bytes else 0
        own = placeholder.model_options, placeholder.additional_models
        placeholder.model_options, placeholder.additional_models = patcher.model_options, patcher.additional_models
        try:
            return load(placeholder)
        finally:  # the patcher's options may refer to the model, which would then never be freed
            placeholder.model_options, placeholder.additional_models = own


class _ComfyUNet(_ComfyDenoiser, LdmUNetTakeover):
    def require_understood(self, options: Any) -> None:
        require_recognised(options)

    def end_job(self) -> None:
        super().end_job()
        self._additions = ComfyAdditions()

    def run(self, patcher: Any, module: nn.Module, x: Tensor, times: Tensor, arguments: dict[str, Any]) -> Tensor:
        if self.is_first_call:
            require_ldm_unet(module)  # some nodes hook layers only once sampling has begun
        options, given = arguments["transformer_options"], (arguments["context"], arguments.get("y"))
        equal_halves = _has_equal_halves(patcher, self.noise_shape, x, options)
        additions = self._additions.of_call(module, x, options)
        return self.predict(
            x, times, *given, arguments.get("control"), x.dtype, equal_halves=equal_halves, additions=additions
        )


class _ComfyTransformer(_ComfyDenoiser, ComfyTransformerTakeover):
    def run(self, patcher: Any, module: nn.Module, x: Tensor, times: Tensor, arguments: dict[str, Any]) -> Tensor:
        if self.is_first_call:
            self.require_stock(module)
        return self.call(module, x, times, {**arguments, "transformer_options": None})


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


def _is_unet(module: nn.Module) -> bool:
    return hasattr(module, "input_blocks")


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


def _prepare(
    precision: str, attention: str, executor: Any, patcher: Any, shape: Any, conds: Any, *more: Any, **options: Any
) -> Any:
    """Wraps ComfyUI's preparation for sampling, to load the placeholder in place of the model's weights."""

    def load(loaded: Any) -> Any:
        return executor.original(loaded, shape, conds, *more, **options)

    try:
        taken = None if _unknown_parts else _take_job(precision, attention, patcher, shape, conds, load)
    except (AttributeError, TypeError) as error:  # only a job shows what a version's patchers are like
        loaded = load(patcher)  # if this fails too, the fault is not Impasto's
        _unknown_parts.append(f"patchers of a known design ({error})")
        _log.warning("Impasto: %s", unknown_host("ComfyUI", _unknown_parts[0]))
        return loaded
    return taken or load(patcher)


def _take_job(precision: str, attention: str, patcher: Any, shape: Any, conds: Any, load: Callable[[Any], Any]) -> Any:
    """What ComfyUI's preparation gives, or None if the job is declined."""
    model, module = patcher.model, patcher.get_model_object("diffusion_model")
    if module not in _unet_takeovers or _unet_takeovers[module].adapter.precision != precision:
        kind = _ComfyUNet if _is_unet(module) else _ComfyTransformer
        _unet_takeovers[module] = kind(patcher, precision)
    takeover = _unet_takeovers[module]
    takeover.adapter.attention = attention
    takeover.start_job(patcher, module, conds)
    if takeover.declined:
        return None

    patcher.unpatch_model(unpatch_weights=False)
    patcher.patch_model(load_weights=False)
    _, *rest = takeover.load_for(patcher, load)
    for part in model.children():
        if part is not module:
            part.to(patcher.load_device)  # the table of noise levels
    takeover.job, takeover.noise_shape = ref(patcher), tuple(shape)
    return (model, *rest)


def _require_room(device: torch.device, nbytes: int) -> None:
    """Refuse weights that the card could not hold if ComfyUI unloaded everything, before it unloads anything.

    The adapter weighs the whole job, once that has been planned.
    """
    if device.type != "cuda":  # the size is a card's; the CPU keeps other formats
        return
    entries = (entry for entry in comfy.model_management.current_loaded_models if entry.device == device)
    hosts = (each.model_loaded_memory() for each in entries if each.model and not _is_placeholder(each.model))
    ours = (takeover.adapter.held_bytes for takeover in (*_unet_takeovers.values(), *_vae_takeovers.values()))
    if nbytes > (room := int(comfy.model_management.get_free_memory(device) + sum(hosts) + sum(ours))):
        need = format_need(nbytes)
        raise UnsupportedError(f"its weights take {need} in Impasto, and {device} has {format_room(room)} for them")


def _is_placeholder(patcher: Any) -> bool:
    return isinstance(patcher.model, ImpastoMemory)


def _unload_clones(patcher: Any) -> bool:
    """Whether ComfyUI had loaded the model's own weights."""
    entries = comfy.model_management.current_loaded_models
    places = [index for index, entry in enumerate(entries) if patcher.is_clone(entry.model)]
    for index in reversed(places):
        entries.pop(index).model_unload()
    return bool(places)


def _require_only_weights_changed(patcher: Any, conds: Any) -> None:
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
        takeover.end_job()


def _forward(executor: Any, *arguments: Any, **options: Any) -> Any:
    """Wraps the denoiser's forward."""
    return _call(executor.class_obj, executor.original, *arguments, **options)


def _apply_unwrapped(executor: Any, *arguments: Any, **options: Any) -> Any:
    """Wraps the call of a denoiser that has no wrappers of its own, such as SD 3's, to replace its forward."""
    module = executor.class_obj.diffusion_model
    with with_forward(module, partial(_call, module, module.forward)):
        return executor.original(*arguments, **options)


def _sample_with_prompt_part(executor: Any, *arguments: Any, **options: Any) -> Any:
    """Wraps a job of a model such as Anima, a part of which ComfyUI calls by itself once the model is loaded."""

    def forward(*given: Any, **named: Any) -> Any:
        takeover = _unet_takeovers.get(module)
        if not isinstance(takeover, _ComfyTransformer) or not takeover.job or takeover.declined:
            return original(*given, **named)
        with with_forward(part, original):
            return takeover.run_prompt_part(part, *given, **named)

    module = executor.class_obj.model_patcher.get_model_object("diffusion_model")
    original = (part := cast(nn.Module, prompt_part_of(module))).forward
    with with_forward(part, forward):
        return executor.original(*arguments, **options)


def _call(module: Any, original: Callable[..., Any], x: Tensor, *arguments: Any, **options: Any) -> Any:
    """If Impasto declines in mid-job, the host's weights are loaded and `original` carries on."""
    takeover = _unet_takeovers.get(module)
    if takeover and takeover.job and not takeover.declined and (patcher := takeover.job()) is not None:

        def work() -> Tensor:
            times, *rest = arguments
            named = dict(zip(_argument_names(module.__class__)[2:], rest, strict=False)) | options
            named["transformer_options"] = named.get("transformer_options") or {}
            takeover.require_understood(named["transformer_options"])
            result = takeover.run(patcher, module, x, times, named)
            takeover.is_first_call = False
            return result

        if (result := takeover.attempt(module, work)) is not None:
            return result
        in_use = comfy.model_management.loaded_models(only_currently_used=True)
        comfy.model_management.load_models_gpu(
            [patcher, *(other for other in in_use if other not in (None, takeover.placeholder))],
            memory_required=patcher.memory_required(torch.Size(x.shape)),
        )
    return original(x, *arguments, **options)


@cache
def _argument_names(kind: Any) -> list[str]:
    """The names of what a denoiser's wrappers are given by position. Each kind of model has its own order."""
    return list(inspect.signature(getattr(kind, "_forward", kind.forward)).parameters)[1:]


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
