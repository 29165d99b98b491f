"""The extension, in small imitations of A1111 and of Forge."""

import copy
import sys
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from functools import wraps
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from support import engines, internals, ldm
from support.internals import setup_of
from support.oracles import seeded_network

from impasto.checkpoints.loading import DEMO_FOLDER
from impasto.engines.store import EngineStore
from impasto.hosts.adapter import Adapter
from impasto.pipeline.devices import DeviceOptions

CPU, CARD = torch.device("cpu"), torch.device("meta")  # nothing runs on that card, but weights can be seen to move


def host(name):
    return sys.modules[f"modules.{name}"]


def fire(event, *arguments):
    for callback in host("script_callbacks").callback_map[f"callbacks_{event}"]:
        callback(*arguments)


def start(load_plugin, model, more_modules, *, lacking=()):
    """Loads the extension and activates its option as "Automatic" does. Returns its script."""

    def get_unet_option():
        name = host("shared").sd_model.sd_checkpoint_info.model_name
        return next(option for option in options if option.model_name == name)

    def apply_unet():
        host("sd_unet").current_unet = host("sd_unet").current_unet or get_unet_option().create_unet()

    model.sd_checkpoint_info, callbacks, options = SimpleNamespace(model_name="mix"), defaultdict(list), []
    events = ("list_unets", "ui_tabs", "model_loaded", "cfg_denoiser")
    modules = {
        "gradio": vars(SimpleNamespace(Progress=MagicMock())),
        "modules": {},
        "modules.call_queue": {"queue_lock": nullcontext()},
        "modules.devices": {"device": CPU, "dtype_unet": torch.float32},
        "modules.extensions": {"active": list},
        "modules.lowvram": {"module_in_gpu": None},
        "modules.script_callbacks": {
            "callback_map": callbacks,
            **{f"on_{event}": callbacks[f"callbacks_{event}"].append for event in events},
        },
        "modules.scripts": {"Script": object},
        "modules.sd_hijack_unet": {"th": SimpleNamespace()},
        "modules.sd_models": {},
        "modules.sd_unet": {
            "SdUnet": torch.nn.Module,
            "SdUnetOption": object,
            "current_unet": None,
            "get_unet_option": get_unet_option,
            "apply_unet": apply_unet,
        },
        "modules.shared": {
            "sd_model": model,
            "loaded_hypernetworks": [],
            "opts": SimpleNamespace(batch_cond_uncond=True),
            "cmd_opts": SimpleNamespace(lowvram=False),
        },
    }
    modules["modules.sd_unet"] = {
        name: each for name, each in modules["modules.sd_unet"].items() if name not in lacking
    }
    script = load_plugin("webui/scripts/impasto_unet.py", modules | more_modules)["PassMarker"]()
    fire("list_unets", options)
    if options:
        apply_unet()
    return script


class HijackedUNet(ldm.UNetModel):
    def forward(self, *given, **more):
        if unet := host("sd_unet").current_unet:
            return unet.forward(*given, **more)
        for layer in self.modules():
            sys.modules["networks"].network_apply_weights(layer)
        return super().forward(*given, **more)


def checkpoint(unet):
    for name, layer in unet.named_modules():
        layer.network_layer_name = f"{name}.weight"
    model = torch.nn.ModuleDict({"model": torch.nn.ModuleDict({"diffusion_model": unet})})
    model.lowvram, model.sd_checkpoint_info = False, SimpleNamespace(model_name="other")
    return model


class Denoiser:
    """Each pass has its own, and `p` is the job."""

    def __init__(self, p=None):
        self.p = p or MagicMock()

    def start_step(self, rows=2, prompts=(1, 77), negatives=(1, 154)):
        shown = {"x": (rows, 4, 8, 8), "text_cond": prompts, "text_uncond": negatives}
        fire("cfg_denoiser", SimpleNamespace(denoiser=self, **{name: torch.empty(s) for name, s in shown.items()}))

    @torch.no_grad()
    def step(self, given, **more):
        self.start_step()
        return host("shared").sd_model.model.diffusion_model(*given, **more)


@pytest.fixture
def a1111(load_plugin):
    """It merges LoRAs into a layer, in place, only when that layer is called. Its jobs run no scripts."""
    unet, loaded = HijackedUNet(), []

    def apply_weights(layer):
        wanted = tuple((net.name, net.te_multiplier, net.unet_multiplier, net.dyn_dim) for net in loaded)
        if hasattr(layer, "weight") and wanted != getattr(layer, "network_current_names", ()):
            layer.weight.copy_(vars(layer).setdefault("backup", layer.weight.clone()))
            for net in loaded:
                layer.weight += net.unet_multiplier * net.modules.get(layer.network_layer_name, 0)
            layer.network_current_names = wanted

    def job(given, strength=None, **more):
        lora = {"name": "m", "te_multiplier": 1, "dyn_dim": None, "modules": ldm.lora_changes()}
        loaded[:] = [SimpleNamespace(unet_multiplier=strength, **lora)] if strength else []
        return Denoiser().step(given, **more)

    def adapter():
        return host("sd_unet").current_unet.a1111.takeover().adapter

    model = checkpoint(unet)
    start(load_plugin, model, {"networks": {"loaded_networks": loaded, "network_apply_weights": apply_weights}})
    return SimpleNamespace(unet=unet, model=model, job=job, adapter=adapter)


def test_a1111_applies_a_lora_once_and_another_strength_builds_nothing(a1111, work):
    given, adapter = ldm.inputs(), a1111.adapter()
    for strength in (0.6, 0.6, 0.3, 0):
        assert ldm.error(a1111.job(given, strength), ldm.merged(strength)(*given)) < 1e-4
    assert (work["bind"], a1111.unet.calls, adapter.calls) == (1, 0, 4)
    host("sd_unet").current_unet.deactivate()
    assert adapter.held_bytes == 0
    assert "_apply" not in vars(a1111.unet)


def test_a1111s_console_names_each_pass_and_a_pass_with_odd_sides_goes_back(a1111, capsys):
    first = Denoiser()
    odd, last = Denoiser(first.p), Denoiser(first.p)
    for denoiser, size in ((first, 8), (first, 8), (odd, 7), (odd, 7), (last, 6)):
        denoiser.step(ldm.inputs(size=size))
    assert a1111.unet.calls == 2
    note = (passes := capsys.readouterr().out.splitlines()).pop(1)
    assert passes == [
        f"Impasto: {size}, 1 image, up to 75 tokens: no engine is built, so default kernels run."
        for size in ("64x64", "48x48")
    ]
    assert "not a multiple of 16" in note


def test_the_console_sends_users_to_the_tab_since_the_command_is_not_installed(a1111, monkeypatch, capsys):
    a1111.job(ldm.inputs())
    target = setup_of(a1111.adapter()).target
    monkeypatch.setattr("impasto.hosts.adapter.published", lambda: [target.architecture])
    EngineStore().save(replace(engines.engine("name=near,size=128", target), context_width=ldm.CONTEXT))
    a1111.job(ldm.inputs())
    assert "in the Impasto tab, build the profile name=64x64,size=64," in capsys.readouterr().out


def test_a1111_is_followed_to_a_checkpoint_that_it_had_kept_and_to_a_refiner(a1111):
    given, y, first = ldm.inputs(), ldm.noise(2, 2816), a1111.adapter()
    a1111.job(given)
    other = HijackedUNet(added=2816, seed=1)
    want, host("shared").sd_model = ldm.UNetModel.forward(other, *given, y), checkpoint(other)
    assert ldm.error(a1111.job(given, y=y), want) < 1e-4
    assert (first.held_bytes, other.calls) == (0, 1)

    host("sd_unet").current_unet.deactivate()
    host("sd_unet").current_unet, host("shared").sd_model = None, a1111.model
    fire("model_loaded", a1111.model)
    assert host("sd_unet").current_unet


def test_a1111_runs_a_job_with_a_hypernetwork_or_a_replaced_forward_itself(a1111, capsys):
    given, first = ldm.inputs(), Denoiser()
    host("shared").loaded_hypernetworks.append(object())
    assert ldm.error(a1111.job(given, 0.6), ldm.merged(0.6)(*given)) < 1e-5
    assert "because a hypernetwork" in capsys.readouterr().out
    first.step(given)
    Denoiser(first.p).step(given)
    assert capsys.readouterr().out.count("because a hypernetwork") == 1
    host("shared").loaded_hypernetworks.clear()

    original, a1111.unet.forward = a1111.unet.forward, lambda *given: -original(*given)
    assert ldm.error(a1111.job(given), -ldm.merged(0)(*given)) < 1e-5
    assert "has replaced its forward" in capsys.readouterr().out
    a1111.unet.forward = original
    a1111.job(given)
    assert a1111.unet.calls == 4


@pytest.fixture
def equal_halves(monkeypatch):
    """What each call says of its rows, which is all that is known on a card."""
    said = []
    monkeypatch.setattr(Adapter, "predict", lambda adapter, given: said.append(given.equal_halves) or given.latent)
    return said


@torch.no_grad()
def test_a1111_has_equal_halves_only_in_a_whole_step_with_one_prompt_an_image(a1111, equal_halves):
    plain, with_and, longer = ((2, (1, 77), (1, 77)), (4, (3, 77), (1, 77)), (2, (1, 154), (1, 77)))
    for step, call in ((plain, (2, 8)), (with_and, (4, 8)), (longer, (2, 8)), (plain, (1, 8)), (plain, (2, 4))):
        Denoiser().start_step(*step)
        a1111.unet(*ldm.inputs(*call))
    assert equal_halves == [True, False, False, False, False]


def test_a1111_trains_on_its_own_unet(a1111):
    x, times, context = ldm.inputs()
    assert a1111.unet(x, times, context.requires_grad_()).requires_grad


def test_a1111_gets_a_job_back_only_while_hypertile_or_freeu_is_on(a1111, monkeypatch, capsys):
    given, layer = ldm.inputs(), a1111.unet.input_blocks[1][1].transformer_blocks[0].attn1
    tile, freeu = SimpleNamespace(forward=layer.forward, enabled=True), SimpleNamespace(enable=False)
    wrapper = wraps(tile.forward)(lambda *given: tile.forward(*given))
    vars(layer).update({"__webui_hypertile_params": tile, "forward": wrapper})
    host("sd_hijack_unet").th.cat = torch.cat
    monkeypatch.setitem(sys.modules, "lib_free_u.global_state", SimpleNamespace(instance=freeu))
    for tile.enabled, freeu.enable, told in ((1, 0, "Hypertile"), (0, 0, "64x64"), (0, 1, "FreeU")):
        a1111.job(given)
        assert told in capsys.readouterr().out
    assert (a1111.unet.calls, layer.forward) == (2, wrapper)


def test_a1111_gets_a_job_back_when_an_extension_patches_a_class_or_hooks_between_steps(a1111, monkeypatch, capsys):
    given, denoiser = ldm.inputs(), Denoiser()
    host("script_callbacks").callback_map["callbacks_cfg_denoised"].append(print)
    denoiser.step(given)
    hook = a1111.unet.out.register_forward_hook(lambda layer, given, result: -result)
    assert ldm.error(denoiser.step(given), -ldm.merged(0)(*given)) < 1e-5
    hook.remove()

    extension = SimpleNamespace(name="louder", path=str(Path(__file__).parent), is_builtin=False)
    host("extensions").active = lambda: [extension]
    monkeypatch.setattr(HijackedUNet, "forward", ldm.UNetModel.forward)
    monkeypatch.setattr(ldm.Downsample, "forward", lambda layer, x: 2 * layer.op(x))
    with torch.no_grad():
        Denoiser().start_step()
        host("sd_unet").current_unet.forward(*given)
    assert "louder has replaced Downsample.forward" in capsys.readouterr().out


def test_a1111_moving_its_model_keeps_the_unet_off_the_card_and_frees_ours(a1111):
    a1111.job(ldm.inputs())
    host("devices").device = CARD
    a1111.model.to(CARD)
    assert a1111.adapter().held_bytes
    assert not on_card(a1111.unet)
    assert a1111.model.half().model.diffusion_model.out[2].weight.dtype == torch.float16
    host("devices").device = CPU
    a1111.model.to("meta")
    assert not a1111.adapter().held_bytes


def on_card(unet):
    return {name.split(".")[0] for name, weight in unet.named_parameters() if weight.device == CARD}


@pytest.mark.parametrize(
    ("flag", "moved"),
    [("", "all"), ("medvram, fetched", "all"), ("medvram", set()), ("lowvram", {"out"})],
)
def test_a1111_finds_the_weights_where_it_left_them_when_it_gets_a_job_back(a1111, flag, moved):
    host("devices").device, host("shared").cmd_opts.lowvram, a1111.model.lowvram = CARD, flag == "lowvram", bool(flag)
    host("lowvram").module_in_gpu = a1111.model.model if "fetched" in flag else None
    a1111.unet.forward = print
    Denoiser().start_step()
    assert on_card(a1111.unet) == (set(a1111.unet._modules) if moved == "all" else moved)


def test_a1111_gets_back_a_model_whose_forward_never_asks_the_option(a1111, capsys):
    sd3 = torch.nn.Sequential(torch.nn.Linear(1, 1))
    host("devices").device, host("shared").sd_model = CARD, checkpoint(sd3)
    Denoiser().start_step()
    assert on_card(sd3)
    assert "not SD 1, SD 2 or SDXL" in capsys.readouterr().out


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

    def job(given, strength=None, *, steps=1, prompts=1, control=None, later=lambda patcher: None):
        engine.forge_objects = objects = type("ForgeObjects", (), {"unet": UnetPatcher(model), "vae": vae})()
        if strength:
            changes = ldm.lora_changes().items()
            objects.unet.lora_patches["m", strength] = {f"diffusion_model.{k}": [(strength, c)] for k, c in changes}
        for _ in range(2):
            script.process_before_every_sampling(SimpleNamespace(sd_model=engine))
        objects.unet = objects.unet.clone()
        later(objects.unet)
        sampling_prepare(objects.unet, given[0])
        fire("cfg_denoiser", SimpleNamespace(x=given[0][::prompts]))
        passed = objects.unet.model_options["transformer_options"] | {"cond_or_uncond": [0] * prompts}
        more = {"context": given[2], "control": control, "transformer_options": passed}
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
    hook = host("sd_unet").current_unet.forge
    return SimpleNamespace(
        unet=unet, vae=vae, job=job, loaded=loaded, adapter=lambda: internals.forge_adapter(hook, model)
    )


def test_forge_runs_every_step_on_the_engine_though_it_never_calls_the_option(forge, capsys):
    given, control = ldm.inputs(), ldm.control()
    assert ldm.error(forge.job(given, steps=5, control=control), ldm.merged(0)(*given, control=control)) < 1e-4
    assert (forge.adapter().calls, forge.unet.calls) == (5, 0)
    assert capsys.readouterr().out.count("Impasto: 64x64") == 1


def test_forge_has_equal_halves_only_for_two_prompts_and_no_wrapper(forge, equal_halves):
    forge.job(ldm.inputs(), prompts=2)
    forge.job(ldm.inputs(4), prompts=4)
    forge.job(ldm.inputs(), prompts=2, later=lambda patcher: patcher.model_options.update(model_function_wrapper=print))
    assert equal_halves == [True, False, False]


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


class ForkPatcher(UnetPatcher):
    """As in Forge Neo and reForge, which follow ComfyUI: clones share the backups of merged weights."""

    offload_device = CPU

    def __init__(self, model, *devices):
        self.model, self.patches, self.backup, self.patches_uuid, self.extras = model, {}, {}, object(), []
        self.object_patches, self.model_options = {}, {"transformer_options": {}}
        self.extra_preserved_memory_during_sampling = 0

    def clone(self):
        clone = copy.copy(self)
        clone.model_options, clone.extras = copy.deepcopy(self.model_options), list(self.extras)
        return clone

    def add_extra_model_patcher_during_sampling(self, patcher):
        self.extras.append(patcher)

    def unpatch(self):
        while self.backup:
            key, kept = self.backup.popitem()
            attrgetter(key)(self.model).copy_(kept.weight)

    def load(self):
        self.unpatch()
        for key, weight in self.model.named_parameters():
            if key in self.patches:
                self.backup[key] = SimpleNamespace(weight=weight.clone())
                weight.copy_(merge_lora_to_weight(self.patches[key], weight, key))


FORKS = {
    "Forge Neo": (
        "backend.memory_management",
        "backend.patcher.base",
        "backend.patcher.lora",
        "backend.sampling.sampling_function",
    ),
    "reForge": (
        *(f"ldm_patched.modules.{name}" for name in ("model_management", "model_patcher", "lora")),
        "modules_forge.forge_sampler",
    ),
}


@pytest.fixture(params=FORKS)
def fork(load_plugin, request):
    unet, loaded, vae = ldm.UNetModel(), [], SimpleNamespace(device=CPU, output_device=CPU, vae_dtype=torch.float32)
    plain, engine = ForkPatcher(torch.nn.ModuleDict({"diffusion_model": unet})), SimpleNamespace(forge_objects=None)
    vae.first_stage_model = torch.nn.Identity()
    vae.patcher, vae.decode = ForkPatcher(vae.first_stage_model), torch.neg

    def sampling_prepare(patcher, x):
        for each in (patcher, *patcher.extras):
            each.load()
            loaded.append(SimpleNamespace(model=each, model_unload=each.unpatch))

    def job(given, strength=0, later=lambda patcher: None):
        engine.forge_objects = objects = type("ForgeObjects", (), {"unet": plain.clone(), "vae": vae})()
        objects.unet.patches = {f"diffusion_model.{k}": [(strength, c)] for k, c in ldm.lora_changes().items()}
        objects.unet.patches_uuid = strength
        script.process_before_every_sampling(SimpleNamespace(sd_model=engine))
        later(objects.unet)
        sampling_prepare(objects.unet, given[0])
        options = objects.unet.model_options["transformer_options"]
        return objects.unet.model.diffusion_model(*given[:2], context=given[2], transformer_options=options)

    memory = {"current_loaded_models": loaded, "load_models_gpu": MagicMock(), "VAE_ALWAYS_TILED": False}
    merges = dict.fromkeys(("merge_lora_to_weight", "calculate_weight"), merge_lora_to_weight)
    contents = (memory, {"ModelPatcher": ForkPatcher}, merges, {"sampling_prepare": sampling_prepare})
    modules = dict(zip(FORKS[request.param], contents, strict=True))
    packages = {name.rsplit(".", depth)[0]: {} for depth in (2, 1) for name in modules}
    script = start(load_plugin, engine, packages | modules, lacking=("SdUnet",))
    return SimpleNamespace(unet=unet, plain=plain, job=job, loaded=loaded, engine=engine, script=script)


def test_a_fork_applies_a_lora_once_whoever_merged_last_and_can_free_our_memory(fork, capsys):
    given, options = ldm.inputs(), {"patches": {"input_block_patch": [torch.tanh]}}
    got = fork.job(given, 0.6, later=lambda patcher: patcher.model_options.update(transformer_options=options))
    assert ldm.error(got, ldm.merged(0.6)(*given, transformer_options=options)) < 1e-5
    assert "because the model is patched" in capsys.readouterr().out
    for strength in (0.6, 0.3, 0):
        assert ldm.error(fork.job(given, strength), ldm.merged(strength)(*given)) < 1e-4
    assert fork.unet.calls == 1
    assert not any(list(entry.model.model.parameters()) for entry in fork.loaded)
    adapter = internals.forge_adapter(host("sd_unet").current_unet.forge, fork.plain.model)
    assert adapter.held_bytes
    fork.loaded[-1].model.model.to("meta")
    assert not adapter.held_bytes
    assert fork.engine.forge_objects.vae.decode(torch.ones(1)) == -1  # it is not of SD's design


def test_what_a_fork_does_to_the_last_passs_unet_reaches_the_real_one(fork, capsys):
    given, other = ldm.inputs(), ldm.UNetModel(seed=1)
    fork.job(given)
    proxy = fork.engine.forge_objects.unet.model.diffusion_model
    proxy.load_state_dict(other.state_dict())
    assert ldm.error(proxy(*given[:2], context=given[2]), other(*given)) < 1e-4
    for layer in proxy.modules():
        layer.padding_mode = "circular"
    fork.job(given)
    assert "because seamless tiling is on" in capsys.readouterr().out


def test_the_script_goes_after_those_that_may_patch_weights(fork):
    runner = SimpleNamespace(alwayson_scripts=["first", fork.script, "last"], callback_map={"stale": []})
    fork.script.before_process_batch(SimpleNamespace(scripts=runner))
    assert vars(runner) == {"alwayson_scripts": ["first", "last", fork.script], "callback_map": {}}


def test_a_version_with_other_patchers_is_told_once_and_runs_its_jobs_itself(fork, capsys, monkeypatch):
    monkeypatch.delattr(ForkPatcher, "add_extra_model_patcher_during_sampling")
    for _ in range(2):
        assert ldm.error(fork.job(ldm.inputs(), 0.6), ldm.merged(0.6)(*ldm.inputs())) < 1e-5
    (line,) = capsys.readouterr().out.splitlines()
    assert "not one that Impasto knows" in line


@pytest.mark.parametrize(("more", "lacking"), [({"modules_forge": {}}, ()), ({}, ("SdUnet",))])
def test_an_unknown_host_is_told_once_and_nothing_is_registered(load_plugin, capsys, more, lacking):
    script = start(load_plugin, SimpleNamespace(), more, lacking=lacking)
    script.process_before_every_sampling(SimpleNamespace())
    assert not any(host("script_callbacks").callback_map.values())
    (line,) = capsys.readouterr().out.splitlines()
    assert "not one that Impasto knows" in line


def test_the_tabs_actions_build_many_and_list_pin_and_remove(tmp_path):
    from impasto.hosts import engine_actions

    def build(files, presets, specs):
        return engine_actions.build_engines(files, presets, specs, lambda: DeviceOptions("reference"), progress.append)

    progress, broken = [], tmp_path / "broken.safetensors"
    broken.write_bytes(b"not a checkpoint")
    outcome = build([str(DEMO_FOLDER), str(broken)], [], "name=a,size=64\n\nname=b,size=72")
    assert "Cannot build" in outcome
    assert "broken.safetensors" in outcome
    assert outcome.count(": built in") == 2
    assert progress
    _, (a, b), _ = engine_actions.listing()
    assert engine_actions.manage("Pin", b).startswith("Pinned b")
    assert [(row[0], row[-1]) for row in engine_actions.listing()[0]] == [("a", ""), ("b", "yes")]
    assert engine_actions.manage("Unpin", a).startswith("No pin matches")
    assert engine_actions.manage("Remove", a).startswith("Removed a")
    assert engine_actions.manage("Remove", a) == "Choose an engine from the list."
    assert [engine.name for engine in EngineStore().scan()[0]] == ["b"]
    assert build([], ["512"], "") == "Choose at least one checkpoint."
    assert "Unknown preset" in build([str(DEMO_FOLDER)], ["huge"], "")
