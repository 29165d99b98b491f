import logging
import runpy
import sys
from collections import Counter
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import pytest

PLUGINS = Path(__file__).resolve().parents[2] / "plugins"


@pytest.fixture
def load_plugin(monkeypatch):
    """Runs a file under plugins/ against imitations of the host's modules, given as {module: {name: value}}."""
    before = set(sys.modules)

    def load(path, modules):
        for name, contents in modules.items():
            module = ModuleType(name)
            vars(module).update(contents)
            monkeypatch.setitem(sys.modules, name, module)
            parent, _, child = name.rpartition(".")
            if parent:
                setattr(sys.modules[parent], child, module)
        return runpy.run_path(str(PLUGINS / path))

    yield load
    for name in ("a1111", "comfyui", "comfyui_nodes", "webui", "webui_tab"):  # they hold those imitations
        if f"impasto.hosts.{name}" not in before:
            sys.modules.pop(f"impasto.hosts.{name}", None)


@pytest.fixture
def work(monkeypatch):
    """Counts what the CPU back end is asked for: "bind" for each program, "pack" for each weight that it reads."""
    from impasto.backends.cpu.backend import CpuBackend
    from impasto.hosts.tensors import HostRows, HostTensor

    counts = Counter()
    reads = [("pack", kind, "read_into") for kind in (HostTensor, HostRows)]
    for kind, owner, name in (("bind", CpuBackend, "bind"), *reads):

        def counted(*arguments, kind=kind, original=getattr(owner, name)):  # noqa: B008
            counts[kind] += 1
            return original(*arguments)

        monkeypatch.setattr(owner, name, counted)
    return counts


@pytest.fixture
def comfy(load_plugin, caplog):
    import torch
    from support import ldm
    from support.comfyui import Chain, Comfy, Patcher, calculate_weight

    caplog.set_level(logging.INFO, "impasto")
    host = Comfy()
    management = {
        "current_loaded_models": host.loaded,
        "free_memory": host.free_memory,
        "minimum_inference_memory": lambda: 0,
        "load_models_gpu": host.load_models_gpu,
        "unload_all_models": host.unload_all_models,
        "loaded_models": lambda only_currently_used: [entry.model for entry in host.loaded],
        "throw_exception_if_processing_interrupted": lambda: None,
    }
    extension = {
        "CallbacksMP": SimpleNamespace(ON_CLEANUP="cleanup", ON_DETACH="detach"),
        "WrappersMP": SimpleNamespace(PREPARE_SAMPLING="prepare", DIFFUSION_MODEL="unet", APPLY_MODEL="apply"),
        "WrapperExecutor": Chain,
    }
    modules = {
        "comfy": {},
        "comfy.lora": {"calculate_weight": calculate_weight},
        "comfy.model_management": management,
        "comfy.model_patcher": {"ModelPatcher": Patcher},
        "comfy.patcher_extension": extension,
        "comfy.utils": {"ProgressBar": MagicMock()},
    }
    host.nodes = load_plugin("comfyui/__init__.py", modules)["NODE_CLASS_MAPPINGS"]
    host.node = lambda patcher: host.nodes["ImpastoModel"]().run(patcher, "auto")[0]
    host.vae_node = lambda vae: host.nodes["ImpastoVae"]().run(vae)[0]
    host.unet = ldm.UNetModel()
    host.plain = Patcher(torch.nn.ModuleDict({"diffusion_model": host.unet}))
    return host
