"""The nodes with a UNet, in an imitation of ComfyUI."""

import copy
import json
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from support import internals, ldm
from support.comfyui import Chain, Patcher, Vae
from support.oracles import seeded_network

import impasto
from impasto.engines.profile import parse_profile
from impasto.engines.store import EngineStore


def test_a_lora_counts_once_before_or_after_the_node_and_another_strength_builds_nothing(comfy, work):
    given = ldm.inputs()
    assert ldm.error(comfy.sample(comfy.plain.with_lora(0.6), given), ldm.merged(0.6)(*given)) < 1e-5  # merges in place
    assert ldm.error(ldm.merged(1.2)(*given), ldm.merged(0.6)(*given)) > 0.1
    assert ldm.error(comfy.sample(comfy.node(comfy.plain.with_lora(0.6)), given), ldm.merged(0.6)(*given)) < 1e-4
    work.clear()
    assert ldm.error(comfy.sample(comfy.node(comfy.plain).with_lora(0.3), given), ldm.merged(0.3)(*given)) < 1e-4
    assert ldm.error(comfy.sample(comfy.node(comfy.plain), given), ldm.merged(0)(*given)) < 1e-4
    assert work["pack"]
    assert not work["bind"]
    assert comfy.unet.calls == 1


def test_the_sum_of_two_controlnets_with_an_entry_none(comfy):
    first, second = ldm.control(seed=1), ldm.control(seed=2)
    control = {place: [a + b for a, b in zip(first[place], second[place], strict=True)] for place in first}
    control["output"][1] = None
    short = {"output": first["output"][2:]}
    calls = [(*ldm.inputs(), given) for given in (first, control, short, None)]
    for got, (*given, control) in zip(comfy.sample(comfy.node(comfy.plain), *calls), calls, strict=True):
        assert ldm.error(got, ldm.merged(0)(*given, control=control)) < 1e-4
    assert comfy.unet.calls == 0


def test_residuals_that_cannot_be_added_are_said_to_be_and_the_host_adds_them_with_its_lora(comfy, caplog):
    given, adapter = ldm.inputs(), {"input": [None, ldm.control()["output"][0]]}
    patcher = comfy.node(comfy.plain).with_lora(0.6)
    results = comfy.sample(patcher, given, (*given, adapter), given)
    for got, control in zip(results, (None, adapter, None), strict=True):
        assert ldm.error(got, ldm.merged(0.6)(*given, control=control)) < 1e-4
    assert comfy.unet.calls == 2
    assert caplog.text.count("own UNet runs this job, because a T2I adapter") == 1
    assert ldm.error(comfy.sample(patcher, given), ldm.merged(0.6)(*given)) < 1e-4
    assert comfy.unet.calls == 2


@pytest.mark.parametrize("for_the_job", [True, False])
def test_a_patch_is_not_dropped(comfy, caplog, for_the_job):
    options, given = {"patches": {"input_block_patch": [torch.tanh]}}, ldm.inputs()
    patcher = comfy.node(comfy.plain)
    patcher.model_options["transformer_options"] = options if for_the_job else {}
    got = comfy.sample(patcher, (*given, None, options))
    assert ldm.error(got, ldm.merged(0)(*given, transformer_options=options)) < 1e-5
    assert "because the model is patched (input_block_patch)" in caplog.text


def test_a_control_lora_gets_the_hosts_weights_loaded(comfy, caplog):
    chained = SimpleNamespace(previous_controlnet=type("ControlLora", (), {})())
    patcher = comfy.node(comfy.plain)
    comfy.sample(patcher, ldm.inputs(), conds={"positive": [{"control": chained}]})
    assert [entry.model for entry in comfy.loaded] == [patcher]
    assert "Control-LoRA" in caplog.text


def test_rows_count_as_equal_halves_only_where_comfyui_is_sure_to_have_repeated_the_latent(comfy, monkeypatch):
    def equal_halves(size=8, prompts=(1, 0), wrappers=None, **model_options):
        patcher = comfy.node(comfy.plain)
        patcher.model_options |= model_options
        options = {"cond_or_uncond": prompts, "wrappers": wrappers or {"unet": {"impasto": []}}}
        return bool(comfy.sample(patcher, (*ldm.inputs(size=size), None, options)))

    monkeypatch.setattr("impasto.hosts.adapter.Adapter.predict", lambda _, given: torch.tensor(given.equal_halves))
    assert equal_halves()
    assert not equal_halves(prompts=(0,))  # two images and no guidance
    assert not equal_halves(size=4)  # two areas
    assert not equal_halves(wrappers={"apply": {"other": []}})
    assert not equal_halves(model_function_wrapper=print)


def test_a_later_wrapper_still_runs(comfy):
    patcher, given = comfy.node(comfy.plain), ldm.inputs()
    patcher.add_wrapper_with_key("unet", "other", lambda executor, *arguments: -executor(*arguments))
    assert ldm.error(comfy.sample(patcher, given), -ldm.merged(0)(*given)) < 1e-4
    assert comfy.unet.calls == 0


def test_a_later_wrapper_of_the_preparation_sees_the_real_model_and_may_pass_options_by_position(comfy):
    def wrapper(executor, model, shape, conds, model_options):
        seen.append(model)
        return executor(model, shape, conds, model_options)

    patcher, seen = comfy.node(comfy.plain), []
    patcher.add_wrapper_with_key("prepare", "other", wrapper)
    comfy.sample(patcher, ldm.inputs())
    assert (seen, comfy.unet.calls) == ([patcher], 0)


def test_a_function_wrapper_is_moved_to_the_device_and_does_not_keep_the_model_alive(comfy):
    patcher, moves = comfy.node(comfy.plain), []
    patcher.model_options["model_function_wrapper"] = SimpleNamespace(to=moves.append, model=patcher.model)
    comfy.sample(patcher, ldm.inputs())
    assert moves == [patcher.load_device]
    left = weakref.ref(comfy.unet)
    del patcher, comfy.plain, comfy.unet
    assert left() is None


def test_a_layer_that_is_hooked_once_sampling_has_begun_is_not_dropped(comfy, caplog):
    def wrapper(executor, *arguments):
        with comfy.unet.out.register_forward_hook(lambda layer, given, result: -result):
            return executor(*arguments)

    patcher, given = comfy.node(comfy.plain), ldm.inputs()
    patcher.add_wrapper_with_key("unet", "other", wrapper)
    assert ldm.error(comfy.sample(patcher, given), -ldm.merged(0)(*given)) < 1e-5
    assert "the layer out is hooked" in caplog.text


def test_a_patch_that_gives_the_unet_more_inputs_is_the_hosts_to_apply(comfy, caplog):
    patcher, (x, *rest) = comfy.node(comfy.plain), ldm.inputs()
    patcher.patches = {"diffusion_model.input_blocks.0.0.weight": [(1, torch.zeros(2 * ldm.WIDTH, 8, 3, 3))]}
    assert ldm.error(comfy.sample(patcher, (torch.cat([x, x], 1), *rest)), ldm.merged(0)(x, *rest)) < 1e-5
    assert "changes the shape of a weight" in caplog.text


def test_the_part_that_only_picks_an_attention_kernel_is_no_reason_to_hand_back(comfy):
    comfy.unet.middle_block[1].transformer_blocks[0].attn1.comfy_attention = type(
        "ComfyAttention", (torch.nn.Module,), {}
    )()
    comfy.sample(comfy.node(comfy.plain), ldm.inputs())
    assert comfy.unet.calls == 0


def test_a_model_that_is_shared_among_cards_stays_the_hosts(comfy, caplog):
    patcher = comfy.node(comfy.plain)
    patcher.additional_models = {"multigpu": [comfy.plain.clone()]}
    comfy.sample(patcher, ldm.inputs())
    assert [entry.model for entry in comfy.loaded] == [patcher]
    assert "several cards" in caplog.text


def test_the_manager_holds_our_memory_in_place_of_the_hosts_and_can_free_it(comfy):
    comfy.sample(comfy.plain, ldm.inputs())
    comfy.sample(comfy.node(comfy.plain), ldm.inputs())
    (entry,), adapter = comfy.loaded, internals.comfyui_adapter(comfy.unet)
    assert not list(entry.model.model.parameters())
    assert entry.model.size == sum(weight.nbytes for weight in comfy.unet.parameters()) <= adapter.held_bytes
    comfy.loaded.pop().model_unload()
    assert adapter.held_bytes == 0

    left = weakref.ref(adapter)
    del entry, adapter, comfy.plain, comfy.unet
    assert left() is None


@pytest.mark.parametrize("fits", [True, False])
def test_nothing_is_unloaded_for_weights_that_the_card_could_never_hold(comfy, caplog, monkeypatch, fits):
    patcher, card = comfy.node(comfy.plain), torch.device("cuda:0")
    needed, patcher.load_device = sum(weight.nbytes for weight in comfy.unet.parameters()), card
    own = MagicMock(model=comfy.plain, device=card, model_loaded_memory=lambda: 1000)
    comfy.loaded.append(own)
    free = needed - 1001 + fits
    monkeypatch.setattr("comfy.model_management.get_free_memory", lambda device: free, raising=False)
    Chain(lambda *given: [None], None, patcher.listening("prepare")).execute(patcher, (), {})
    assert own.model_unload.called == fits != ("in Impasto, and cuda:0 has" in caplog.text)


def test_in_an_unknown_version_the_nodes_say_so_once_and_pass_their_inputs_on(load_plugin, caplog):
    nodes, given = load_plugin("comfyui/__init__.py", {"comfy": {}})["NODE_CLASS_MAPPINGS"], object()
    assert nodes["ImpastoModel"]().run(given) == nodes["ImpastoVae"]().run(given) == (given,)
    assert nodes["ImpastoBuild"]().run(given, "512")["result"] == (given,)
    assert caplog.text.count("not one that Impasto knows") == 1


def test_a_version_with_other_patchers_is_told_once_and_runs_its_jobs_itself(comfy, caplog):
    patcher, given = comfy.node(comfy.plain).with_lora(0.6), ldm.inputs()
    del patcher.injections
    for _ in range(2):
        assert ldm.error(comfy.sample(patcher, given), ldm.merged(0.6)(*given)) < 1e-5
    assert comfy.unet.calls == 2
    assert caplog.text.count("not one that Impasto knows") == 1


def test_the_vae_node_decodes_and_hands_another_design_back(comfy, caplog):
    oracle, latent = seeded_network("sd15", "vae"), ldm.noise(2, 4, 3, 4)
    want = oracle.decode(latent).sample.sigmoid().movedim(1, -1)
    assert ldm.error(comfy.vae_node(comfy.vae_node(Vae(ldm.vae_of(oracle)))).decode(latent), want) < 1e-4
    other = torch.nn.Linear(2, 2)
    assert comfy.vae_node(Vae(other)).decode(latent) is other
    assert "own VAE runs this job, because it is not of SD's design" in caplog.text


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda vae: setattr(vae.first_stage_model.decoder.conv_in, "padding_mode", "circular"), "seamless tiling"),
        (lambda vae: setattr(vae.first_stage_model.post_quant_conv, "_conv_forward", print), "the layer post_quant"),
        (lambda vae: setattr(vae.first_stage_model.decoder, "forward", print), "the layer decoder is hooked"),
        (lambda vae: setattr(vae.first_stage_model, "decode", print), "its decoding has been replaced"),
        (lambda vae: vae.patcher.patches.update({"decoder.conv_in.weight": []}), "another node has patched it"),
    ],
)
def test_what_a_later_node_does_to_its_copy_of_the_vae_is_not_dropped(comfy, caplog, alter, reason):
    vae = copy.deepcopy(comfy.vae_node(Vae(ldm.vae_of(seeded_network("sd15", "vae")))))
    alter(vae)
    assert vae.decode(ldm.noise(1, 4, 3, 4)) is vae.first_stage_model
    assert f"own VAE runs this job, because {reason}" in caplog.text


def test_the_build_node_makes_an_engine_and_is_advised_only_where_one_just_misses(comfy, caplog, monkeypatch):
    monkeypatch.setattr("impasto.hosts.adapter.published", lambda: MagicMock(__contains__=lambda _, name: True))
    build = comfy.nodes["ImpastoBuild"]().run
    comfy.sample(comfy.node(comfy.plain), ldm.inputs())
    comfy.load_models_gpu([comfy.plain])
    assert build(comfy.plain, "none", "name=tiny,size=64\n")["result"] == (comfy.plain,)
    assert not comfy.loaded  # tuning had the room
    comfy.load_models_gpu([comfy.plain])
    assert "already built" in build(comfy.plain, "none", "name=tiny,size=64")["ui"]["text"][0]
    assert comfy.loaded
    assert [engine.name for engine in EngineStore().scan()[0]] == ["tiny"]
    comfy.sample(comfy.node(comfy.plain), ldm.inputs())
    assert "64x64, 1 image, up to 75 tokens: engine tiny" in caplog.text
    assert "To tune for it" not in caplog.text
    comfy.sample(comfy.node(comfy.plain), ldm.inputs(size=16))
    _, _, advice = caplog.text.partition("give the Build Engines node the profile ")
    assert parse_profile(advice.split()[0]).describe().startswith("128x128, 1 image")
    with pytest.raises(impasto.RequestError, match="Choose a preset"):
        build(comfy.plain, "none", "")
    with pytest.raises(impasto.ModelError, match="not SD 1, SD 2 or SDXL"):
        build(Patcher(torch.nn.ModuleDict({"diffusion_model": torch.nn.Linear(2, 2)})), "512")


def test_idle_models_go_where_the_room_that_comfyui_made_is_too_little(comfy, monkeypatch):
    comfy.load_models_gpu([idle := Patcher(torch.nn.Linear(2, 2))])
    is_full = lambda: any(entry.model is idle for entry in comfy.loaded)  # noqa: E731
    monkeypatch.setattr("impasto.backends.cpu.backend.CpuBackend.free_bytes", lambda _: 0 if is_full() else 1 << 40)
    comfy.sample(comfy.node(comfy.plain), ldm.inputs())
    assert (comfy.unet.calls, is_full(), len(comfy.loaded)) == (0, False, 1)


def test_the_example_workflow_gives_our_nodes_values_that_they_offer(comfy):
    (path,) = (Path(__file__).parents[2] / "plugins/comfyui/example_workflows").glob("*.json")
    ours = [node for node in json.loads(path.read_text())["nodes"] if node["type"].startswith("Impasto")]
    assert {node["type"] for node in ours} == comfy.nodes.keys()
    for node in ours:
        kinds = [
            kind
            for kind, *_ in comfy.nodes[node["type"]].INPUT_TYPES()["required"].values()
            if kind not in ("MODEL", "VAE")
        ]
        for kind, value in zip(kinds, node["widgets_values"], strict=True):
            assert isinstance(value, str) if kind == "STRING" else value in kind
