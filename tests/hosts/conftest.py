import runpy
import sys
from collections import Counter
from pathlib import Path
from types import ModuleType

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
    for name in ("a1111", "comfyui", "comfyui_nodes", "forge", "webui", "webui_tab"):  # they hold those imitations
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
