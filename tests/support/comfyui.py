"""A small imitation of ComfyUI's patcher, memory manager and sampler."""

import copy
from types import SimpleNamespace

import torch

from support import ldm


class Chain:
    def __init__(self, original, class_obj, wrappers, idx=0):
        self.original, self.class_obj, self.wrappers, self.idx = original, class_obj, wrappers, idx

    new_class_executor = classmethod(lambda cls, *given: cls(*given))

    def execute(self, *given, **more):
        if self.idx == len(self.wrappers):
            return self.original(*given, **more)
        return self.wrappers[self.idx](self, *given, **more)

    def __call__(self, *given, **more):
        return Chain(self.original, self.class_obj, self.wrappers, self.idx + 1).execute(*given, **more)


def calculate_weight(patches, weight, key):
    for strength, change in patches:
        if change.shape != weight.shape:
            weight = torch.nn.functional.pad(weight, (0, 0, 0, 0, 0, change.shape[1] - weight.shape[1]))
        weight += strength * change
    return weight


class Patcher:
    """Clones share the model, and the backups of the weights that the loaded one has merged its patches into."""

    def __init__(self, model, load_device=torch.device("cpu"), offload_device=None, size=0):  # noqa: B008
        self.model, self.load_device, self.offload_device, self.size = model, load_device, offload_device, size
        self.patches, self.backup, self.listeners, self.patches_uuid = {}, {}, {}, object()
        self.model_options = {"transformer_options": {}}
        self.object_patches = self.hook_patches = self.weight_wrapper_patches = self.injections = {}
        self.additional_models = {}

    def clone(self):
        clone = copy.copy(self)
        clone.listeners, clone.model_options = dict(self.listeners), copy.deepcopy(self.model_options)
        return clone

    def with_lora(self, strength):
        clone, changes = self.clone(), ldm.lora_changes()
        clone.patches = {f"diffusion_model.{name}": [(strength, change)] for name, change in changes.items()}
        clone.patches_uuid = object()
        return clone

    def add_wrapper_with_key(self, kind, key, function):
        self.listeners[kind, key] = function

    def remove_wrappers_with_key(self, kind, key):
        self.listeners.pop((kind, key), None)

    add_callback_with_key, remove_callbacks_with_key = add_wrapper_with_key, remove_wrappers_with_key

    def add_callback(self, kind, function):
        self.listeners[kind, None] = function

    def listening(self, wanted):
        return [function for (kind, _), function in self.listeners.items() if kind == wanted]

    def get_model_object(self, name):
        return getattr(self.model, name, None)

    def model_dtype(self):
        return torch.float32

    def memory_required(self, shape):
        return 0

    def is_clone(self, other):
        return self.model is other.model

    def patch_model(self, load_weights=True):
        for key, patches in self.patches.items() if load_weights else ():
            weight = self.model.get_parameter(key)
            self.backup[key] = SimpleNamespace(weight=weight.clone())
            with torch.inference_mode(False):
                weight.data = calculate_weight(patches, weight.clone(), key)

    def unpatch_model(self, unpatch_weights=True):
        while unpatch_weights and self.backup:
            key, kept = self.backup.popitem()
            self.model.get_parameter(key).copy_(kept.weight)


class Vae:
    device, output_device, vae_dtype, process_output = torch.device("cpu"), "cpu", torch.float32, torch.sigmoid

    def __init__(self, module):
        self.first_stage_model, self.patcher = module, Patcher(module)

    def throw_exception_if_invalid(self):
        pass

    def decode(self, latent):
        return self.first_stage_model


class Comfy:
    def __init__(self):
        self.loaded = []

    def load_models_gpu(self, patchers, memory_required=0):
        for entry in self.loaded:
            entry.currently_used = False
        for patcher in patchers:
            if hasattr(wrapper := patcher.model_options.get("model_function_wrapper"), "to"):
                wrapper.to(patcher.load_device)
            self.loaded[:] = [entry for entry in self.loaded if not patcher.is_clone(entry.model)]
            patcher.unpatch_model()
            patcher.patch_model()
            entry = SimpleNamespace(model=patcher, currently_used=True, model_unload=lambda p=patcher: self.unload(p))
            self.loaded.append(entry)

    def free_memory(self, memory_required, device, keep_loaded):
        for entry in [entry for entry in self.loaded if entry not in keep_loaded]:
            self.loaded.remove(entry)
            entry.model_unload()

    def unload(self, patcher):
        patcher.unpatch_model()
        for callback in patcher.listening("detach"):
            callback(patcher, True)

    def unload_all_models(self):
        while self.loaded:
            self.loaded.pop().model_unload()

    def sample(self, patcher, *calls, conds=None):
        """One job. Each call is (latent, timesteps, context, control, more transformer options)."""

        def prepare(model, noise_shape, conds, model_options):
            self.load_models_gpu([model])
            return model.model, conds, []

        with torch.inference_mode():
            chain = Chain(prepare, None, patcher.listening("prepare"))
            unet, results = chain.execute(patcher, (1, 4, 8, 8), conds or {}, model_options={})[0].diffusion_model, []
            for x, time, context, *rest in calls:
                control, more = [*rest, None, None][:2]
                options = patcher.model_options["transformer_options"] | (more or {})
                results.append(
                    Chain(unet, unet, patcher.listening("unet")).execute(x, time, context, None, control, options)
                )
        for callback in patcher.listening("cleanup"):
            callback(patcher)
        return results if calls[1:] else results[0]
