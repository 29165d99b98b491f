"""The extension, in small imitations of A1111 and of Forge."""

import copy
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from support import ldm
from support.oracles import seeded_network

from impasto.engines.store import EngineStore
from impasto.pipeline.setup import DeviceOptions
from impasto.weights.loading import DEMO_FOLDER

CPU = torch.device("cpu")


def start(load_plugin, model, more_modules):
    """Loads the extension and activates its option as "Automatic" does. Returns its script."""
    model.sd_checkpoint_info, listers = SimpleNamespace(model_name="mix"), []
    modules = {
        "gradio": vars(SimpleNamespace(Progress=MagicMock())),
        "modules": {},
        "modules.call_queue": {"queue_lock": nullcontext()},
        "modules.devices": {"device": CPU, "dtype_unet": torch.float32},
        "modules.script_callbacks": {"on_list_unets": listers.append, "on_ui_tabs": lambda callback: None},
        "modules.scripts": {"Script": object},
        "modules.sd_models": {},
        "modules.sd_unet": {"SdUnet": torch.nn.Module, "SdUnetOption": object, "current_unet": None},
        "modules.shared": {"sd_model": model, "loaded_hypernetworks": [], "opts": SimpleNamespace()},
    }
    script, options = load_plugin("webui/scripts/impasto_unet.py", modules | more_modules)["PassMarker"](), []
    for lister in listers:
        lister(options)
    (option,) = (option for option in options if option.model_name == "mix")
    sys.modules["modules.sd_unet"].current_unet = option.create_unet()
    return script


class HijackedUNet(ldm.UNetModel):
    def forward(self, *given, **more):
        if unet := sys.modules["modules.sd_unet"].current_unet:
            return unet.forward(*given, **more)
        for layer in self.modules():
            sys.modules["networks"].network_apply_weights(layer)
        return super().forward(*given, **more)


@pytest.fixture
def a1111(load_plugin):
    """It merges LoRAs into a layer, in place, only when that layer is called."""
    unet, loaded = HijackedUNet(), []
    for name, layer in unet.named_modules():
        layer.network_layer_name = f"{name}.weight"

    def apply_weights(layer):
        wanted = tuple((net.name, net.te_multiplier, net.unet_multiplier, net.dyn_dim) for net in loaded)
        if hasattr(layer, "weight") and wanted != getattr(layer, "network_current_names", ()):
            layer.weight.copy_(vars(layer).setdefault("backup", layer.weight.clone()))
            for net in loaded:
                layer.weight += net.unet_multiplier * net.modules.get(layer.network_layer_name, 0)
            layer.network_current_names = wanted

    def job(given, strength=None):
        lora = {"name": "m", "te_multiplier": 1, "dyn_dim": None, "modules": ldm.lora_changes()}
        loaded[:] = [SimpleNamespace(unet_multiplier=strength, **lora)] if strength else []
        script.process_batch(None)
        script.process_before_every_sampling(None)
        return unet(*given)

    model = SimpleNamespace(model=SimpleNamespace(diffusion_model=unet), lowvram=False)
    script = start(
        load_plugin, model, {"networks": {"loaded_networks": loaded, "network_apply_weights": apply_weights}}
    )
    return SimpleNamespace(unet=unet, job=job, script=script, ours=sys.modules["modules.sd_unet"].current_unet)


def test_a1111_applies_a_lora_once_and_another_strength_builds_nothing(a1111, work):
    given = ldm.inputs()
    for strength in (0.6, 0.6, 0.3, 0):
        assert ldm.error(a1111.job(given, strength), ldm.merged(strength)(*given)) < 1e-4
    assert (work["bind"], a1111.unet.calls, a1111.ours.a1111.adapter.calls) == (1, 0, 4)
    a1111.ours.deactivate()
    assert a1111.ours.a1111.adapter.held_bytes == 0


def test_a1111s_console_names_each_pass(a1111, capsys):
    a1111.job(ldm.inputs())
    a1111.unet(*ldm.inputs())
    a1111.script.before_hr(None)
    a1111.unet(*ldm.inputs(size=16))
    assert capsys.readouterr().out.splitlines() == [
        f"Impasto: {size}, 1 image, up to 75 tokens: no engine is built, so default kernels run."
        for size in ("64x64", "128x128")
    ]


def test_a1111_runs_a_job_with_a_hypernetwork_or_a_replaced_forward_itself(a1111, capsys):
    given, hypernetworks = ldm.inputs(), sys.modules["modules.shared"].loaded_hypernetworks
    hypernetworks.append(object())
    assert ldm.error(a1111.job(given, 0.6), ldm.merged(0.6)(*given)) < 1e-5
    assert "because a hypernetwork" in capsys.readouterr().out
    hypernetworks.clear()

    original, a1111.unet.forward = a1111.unet.forward, lambda *given: -original(*given)
    assert ldm.error(a1111.job(given), -ldm.merged(0)(*given)) < 1e-5
    assert "has replaced its forward" in capsys.readouterr().out
    a1111.unet.forward = original
    a1111.job(given)
    assert a1111.unet.calls == 2


def merge_lora_to_weight(patches, weight, key):
    return weight + sum(strength * change for strength, change in patches)


class LoraLoader:
    def __init__(self, model):
        self.model, self.backup = model, {}

    def refresh(self, lora_patches):
        while self.backup:
            key, weight = self.backup.popitem()
            self.model.get_parameter(key).copy_(weight)
        for key, patches in (item for lora in lora_patches.values() for item in lora.items()):
            weight = self.model.get_parameter(key)
            self.backup.setdefault(key, weight.clone())
            weight.copy_(merge_lora_to_weight(patches, weight, key))


class UnetPatcher:
    load_device = CPU

    def __init__(self, model):
        self.model, self.lora_loader, self.extra_preserved_memory_during_sampling = model, model.lora_loader, 0
        self.lora_patches, self.object_patches, self.model_options = {}, {}, {"transformer_options": {}}

    def clone(self):
        clone = UnetPatcher(self.model)
        clone.lora_patches, clone.model_options = dict(self.lora_patches), copy.deepcopy(self.model_options)
        return clone

    def list_controlnets(self):
        return []

    def add_extra_preserved_memory_during_sampling(self, nbytes):
        self.extra_preserved_memory_during_sampling += nbytes


@pytest.fixture
def forge(load_plugin):
    """It activates the option, but samples through the patcher of the pass and never calls the option's forward."""
    unet, loaded = ldm.UNetModel(), []
    model = torch.nn.ModuleDict({"diffusion_model": unet})
    model.lora_loader = LoraLoader(model)
    engine, vae = SimpleNamespace(forge_objects=None), MagicMock(device=CPU, output_device=CPU, vae_dtype=torch.float32)

    def sampling_prepare(patcher, x):
        loaded.append(SimpleNamespace(model=patcher, model_unload=lambda avoid_model_moving: None))
        patcher.lora_loader.refresh(lora_patches=patcher.lora_patches)

    def job(given, strength=None, *, steps=1, control=None, later=lambda patcher: None):
        engine.forge_objects = objects = type("ForgeObjects", (), {"unet": UnetPatcher(model), "vae": vae})()
        if strength:
            changes = ldm.lora_changes().items()
            objects.unet.lora_patches["m", strength] = {f"diffusion_model.{k}": [(strength, c)] for k, c in changes}
        script.process_batch(None)
        for _ in range(2):
            script.process_before_every_sampling(SimpleNamespace(sd_model=engine))
        objects.unet = objects.unet.clone()
        later(objects.unet)
        sampling_prepare(objects.unet, given[0])
        more = {"context": given[2], "control": control, **objects.unet.model_options}
        return [objects.unet.model.diffusion_model(*given[:2], **more) for _ in range(steps)][-1]

    modules = {
        "backend": {},
        "backend.memory_management": {
            "current_loaded_models": loaded,
            "load_models_gpu": MagicMock(),
            "VAE_ALWAYS_TILED": False,
        },
        "backend.patcher": {},
        "backend.patcher.base": {"ModelPatcher": lambda *given: given},
        "backend.patcher.lora": {"merge_lora_to_weight": merge_lora_to_weight},
        "backend.sampling": {},
        "backend.sampling.sampling_function": {"sampling_prepare": sampling_prepare},
    }
    script = start(load_plugin, engine, modules)
    hook = sys.modules["modules.sd_unet"].current_unet.forge
    return SimpleNamespace(unet=unet, vae=vae, job=job, loaded=loaded, adapter=lambda: hook._seats[model].adapter)


def test_forge_runs_every_step_on_the_engine_though_it_never_calls_the_option(forge, capsys):
    given, control = ldm.inputs(), ldm.control()
    assert ldm.error(forge.job(given, steps=5, control=control), ldm.merged(0)(*given, control=control)) < 1e-4
    assert (forge.adapter().calls, forge.unet.calls) == (5, 0)
    assert capsys.readouterr().out.count("Impasto: 64x64") == 1


def test_forge_is_given_no_weights_to_load_and_frees_ours_when_it_unloads(forge):
    forge.job(ldm.inputs())
    forge.job(ldm.inputs())
    (entry,) = forge.loaded
    assert not list(entry.model.model.parameters())
    assert entry.model.model.diffusion_model.input_blocks is forge.unet.input_blocks
    entry.model.model.to(CPU)
    assert forge.adapter().held_bytes
    entry.model.model.to("meta")
    assert not forge.adapter().held_bytes


def test_forge_decodes_through_its_wrapper(forge):
    oracle, latent = seeded_network("sd15", "vae"), ldm.noise(1, 4, 3, 4)
    forge.vae.first_stage_model = ldm.vae_of(oracle)
    forge.job(ldm.inputs())
    (wrapper,) = forge.vae.clone().patcher.set_model_vae_decode_wrapper.call_args.args
    want = (oracle.decode(latent).sample / 2 + 0.5).clamp(0, 1).movedim(1, -1)
    assert ldm.error(wrapper(None, latent), want) < 1e-4


def test_forge_applies_a_lora_once_whoever_merged_last(forge, work, capsys):
    given, options = ldm.inputs(), {"patches": {"input_block_patch": [torch.tanh]}}
    got = forge.job(given, 0.6, later=lambda patcher: patcher.model_options.update(transformer_options=options))
    assert ldm.error(got, ldm.merged(0.6)(*given, transformer_options=options)) < 1e-5
    assert "because the model is patched" in capsys.readouterr().out
    for strength in (0.6, 0.3, 0):
        assert ldm.error(forge.job(given, strength), ldm.merged(strength)(*given)) < 1e-4
    assert (work["bind"], forge.unet.calls) == (1, 1)


def test_the_tabs_actions_build_many_and_list_pin_and_remove(tmp_path):
    from impasto.hosts import engine_desk

    def build(files, presets, specs):
        return engine_desk.build_engines(files, presets, specs, lambda: DeviceOptions("reference"), progress.append)

    progress, broken = [], tmp_path / "broken.safetensors"
    broken.write_bytes(b"not a checkpoint")
    outcome = build([str(DEMO_FOLDER), str(broken)], [], "name=a,size=64\n\nname=b,size=72")
    assert "Cannot build" in outcome
    assert "broken.safetensors" in outcome
    assert outcome.count(": built in") == 2
    assert progress
    _, (a, b), _ = engine_desk.listing()
    assert engine_desk.manage("Pin", b).startswith("Pinned b")
    assert [(row[0], row[-1]) for row in engine_desk.listing()[0]] == [("a", ""), ("b", "yes")]
    assert engine_desk.manage("Unpin", a).startswith("No pin matches")
    assert engine_desk.manage("Remove", a).startswith("Removed a")
    assert engine_desk.manage("Remove", a) == "Choose an engine from the list."
    assert [engine.name for engine in EngineStore().scan()[0]] == ["b"]
    assert build([], ["512"], "") == "Choose at least one checkpoint."
    assert "Unknown preset" in build([str(DEMO_FOLDER)], ["huge"], "")
