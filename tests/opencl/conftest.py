import pytest

from impasto.backends.opencl.survey import survey


@pytest.fixture(scope="session")
def kernel_cache(tmp_path_factory):
    """PoCL takes up to minutes to optimise a kernel with barriers, and would do it again for each size of launch."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")
        patch.setenv("POCL_WORK_GROUP_SPECIALIZATION", "0")
        patch.setenv("POCL_CACHE_DIR", str(tmp_path_factory.mktemp("pocl")))
        yield tmp_path_factory.mktemp("kernels")


@pytest.fixture
def device(request, kernel_cache, monkeypatch):
    """A GPU for the tests that are marked so, and PoCL for the others. Their kernels are built once for all."""
    wants_cpu = not request.node.get_closest_marker("gpu")
    found = [device for device in survey().devices if device.is_cpu == wants_cpu]
    if not found:
        pytest.skip(f"no OpenCL {'CPU' if wants_cpu else 'GPU'}: {survey().problem}")
    monkeypatch.setenv("IMPASTO_HOME", str(kernel_cache))
    return found[0]


@pytest.fixture
def backend(device):
    """The test fails if any kernel fell back, which would hide that it is wrong."""
    from impasto.backends.opencl.backend import OpenClBackend

    opened = OpenClBackend(device)
    yield opened
    opened.close()
    assert opened.take_notes() == []
