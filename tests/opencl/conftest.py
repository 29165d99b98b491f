import pytest

from impasto.backends.opencl.lowering import Form

# Every kernel moves ragged quads by the same functions, and no network has a ragged norm or attention.
USUAL_FORMS = [
    Form(kind, kernel, "f32", ragged, stored)
    for kind, kernel, stored in (
        ("product", "direct plain", "float16"),
        ("attention", "plain", ""),
        *((kind, "opencl", "") for kind in ("pointwise", "group norm", "norm", "rope", "copy tokens")),
    )
    for ragged in (False, True)
    if not ragged or kind in ("product", "pointwise")
] + [Form("product", "direct plain", "f32", False, "q8_0")]


@pytest.fixture
def unoptimised(monkeypatch):
    """PoCL takes up to minutes to optimise a tiled kernel."""
    monkeypatch.setenv("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")


@pytest.fixture
def device(opencl_device):
    if opencl_device.is_cpu:
        from impasto.backends.opencl.self_test import Trials

        Trials(opencl_device).hold(USUAL_FORMS)  # in one process, which costs as much to start as a kernel to build
    return opencl_device


@pytest.fixture
def backend(device):
    """The test fails if any kernel fell back, which would hide that it is wrong."""
    from impasto.backends.opencl.backend import OpenClBackend

    opened = OpenClBackend(device)
    yield opened
    opened.close()
    assert opened.take_notes() == []
