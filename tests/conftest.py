import gc
import os
import signal
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from filelock import FileLock

# Triton reads this when it is imported, which diffusers may do. On a card the same tests compile the kernels.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# A shell's background jobs ignore Ctrl-C, and the tests that press it would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)

# With torch and diffusers loaded, collecting at Python's usual pace takes a twentieth of the tests' time.
gc.set_threshold(50_000, 10, 50)

# Files that take longest start first, so that no worker is left alone with one at the end.
SLOW_FIRST = (
    "tests/cuda/test_compiling.py",
    "tests/cuda/test_ops.py",
    "tests/pipeline/test_against_diffusers.py",
    "tests/server/",
    "tests/opencl/",
    "tests/cli/test_process.py",
    "tests/models/",
    "tests/pipeline/",
    "tests/cli/",
    "tests/trained/",  # not sooner, since tools/check.py is downloading their networks meanwhile
    "tests/hosts/",
    "tests/trt/",
    "tests/checkpoints/",
)


def pytest_addoption(parser):
    parser.addoption("--checkpoint", help="also compare this file or diffusers folder with diffusers")
    parser.addoption("--checkpoint-config", help="for a file: the diffusers folder or hub id that has its configs")
    parser.addoption("--checkpoint-device", default="auto", help="where Impasto runs it")


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """One worker collects before the others, or each would compile the same thousands of modules to bytecode."""
    with ExitStack() as turn:
        if hasattr(session.config, "workerinput"):
            folder = Path(session.config.option.basetemp).parent
            turn.enter_context(FileLock(folder / "collection.lock"))
            if (folder / "collected").exists():
                turn.close()
            (folder / "collected").touch()
        gc.disable()
        try:
            return (yield)
        finally:
            gc.freeze()  # what was imported stays, so no collection needs to walk it
            gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def rank(item):
        return next((at for at, start in enumerate(SLOW_FIRST) if item.nodeid.startswith(start)), len(SLOW_FIRST))

    if hasattr(config, "workerinput"):
        items.sort(key=rank)


def pytest_terminal_summary(terminalreporter, config):
    """--durations lists tests, but workers are handed whole files."""
    if not config.option.durations:
        return
    seconds = Counter()
    for reports in terminalreporter.stats.values():
        for report in reports:
            if isinstance(report, pytest.TestReport):
                seconds[report.fspath] += report.duration
    terminalreporter.section("slowest files")
    for path, spent in seconds.most_common(config.option.durations):
        terminalreporter.line(f"{spent:6.1f}s {path}")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """No test sees the user's engines, or another test's."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("IMPASTO_HOME", str(folder))
    monkeypatch.setattr("platformdirs.user_data_path", lambda *_, **__: folder.with_name(f"{folder.name}-data"))
    return folder


@pytest.fixture(scope="session")
def kernel_cache(request, tmp_path_factory):
    """The OpenCL kernels that this run has built. All workers share them."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if hasattr(request.config, "workerinput") else own
    (shared / "kernels").mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POCL_WORK_GROUP_SPECIALIZATION", "0")  # or each kernel is compiled twice
        patch.setenv("POCL_CACHE_DIR", str(shared / "pocl"))
        yield shared / "kernels"


@pytest.fixture
def opencl_device(request, kernel_cache, monkeypatch):
    """A GPU for the tests that are marked so, and PoCL for the others. Their kernels are built once for all."""
    from impasto.backends.opencl.discovery import survey

    wants_cpu = not request.node.get_closest_marker("gpu")
    found = [device for device in survey().devices if device.is_cpu == wants_cpu]
    if not found:
        pytest.skip(f"no OpenCL {'CPU' if wants_cpu else 'GPU'}: {survey().problem}")
    monkeypatch.setenv("IMPASTO_HOME", str(kernel_cache))
    return found[0]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Whoever asks for the GPU tests wants them run: a skip would read as a pass."""
    report = yield
    needs_card = item.get_closest_marker("gpu") or item.get_closest_marker("tensorrt")
    if report.skipped and needs_card and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"A GPU test was skipped: {report.longrepr[-1]}"
    return report
