import pytest

from impasto.backends.cpu.extension import ISA_VARIABLE, choose_isa, native


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        choose_isa()  # a build without the kernels fails here, with the way to get them
        metafunc.parametrize("isa", [isa.name for isa in native.instruction_sets() if isa.supported], indirect=True)


@pytest.fixture
def isa(request, monkeypatch):
    """Each instruction set that this machine can run, for the back ends that the test opens."""
    monkeypatch.setenv(ISA_VARIABLE, request.param)
    return request.param
