import pytest

from impasto.backends.opencl.discovery import survey
from impasto.backends.opencl.lowering import Form

# Every kernel moves ragged quads by the same functions, and no network has a ragged norm or attention.
USUAL_FORMS = [
    Form(kind, kernel, "f32", ragged, stored)
    for kind, kernel, stored in (
        ("product", "direct plain", "float16"),
        ("attention", "plain", ""),
        *((kind, "opencl", "") for kind in ("copy", "group norm", "layer norm")),
    )
    for ragged in (False, True)
    if not ragged or kind in ("product", "copy")
] + [Form("product", "direct plain", "f32", False, "q8")]


@pytest.fixture(scope="session")
def kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POCL_WORK_GROUP_SPECIALIZATION", "0")  # or each kernel is compiled twice
        patch.setenv("POCL_CACHE_DIR", str(tmp_path_factory.mktemp("pocl")))
        yield tmp_path_factory.mktemp("kernels")


@pytest.fixture
def unoptimised(monkeypatch):
    """PoCL takes up to minutes to optimise a tiled kernel."""
    monkeypatch.setenv("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")


@pytest.fixture
def device(request, kernel_cache, monkeypatch):
    """A GPU for the tests that are marked so, and PoCL for the others. Their kernels are built once for all."""
    wants_cpu = not request.node.get_closest_marker("gpu")
    found = [device for device in survey().devices if device.is_cpu == wants_cpu]
    if not found:
        pytest.skip(f"no OpenCL {'CPU' if wants_cpu else 'GPU'}: {survey().problem}")
    monkeypatch.setenv("IMPASTO_HOME", str(kernel_cache))
    if wants_cpu:
        from impasto.backends.opencl.self_test import Trials

        Trials(found[0]).hold(USUAL_FORMS)  # in one process, which costs as much to start as a kernel to build
    return found[0]


@pytest.fixture
def backend(device):
    """The test fails if any kernel fell back, which would hide that it is wrong."""
    from impasto.backends.opencl.backend import OpenClBackend

    opened = OpenClBackend(device)
    yield opened
    opened.close()
    assert opened.take_notes() == []
