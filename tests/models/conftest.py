import pytest
from support.running import LIMITS

from impasto.pipeline.devices import open_backend

TARGETS = [
    "reference-f32",
    "cpu-f32",
    "cpu-f16",
    "cpu-bf16",
    *(pytest.param(f"cuda-{precision}", marks=pytest.mark.gpu) for precision in ("f16", "f32", "bf16")),
]


@pytest.fixture(scope="module", params=TARGETS)
def check(request):
    device, precision = request.param.split("-")
    backend = open_backend(device)
    if precision not in backend.precisions:
        pytest.skip(f"{backend.description} has no {precision}")

    def check(comparison):
        error = comparison.error(backend, precision)
        print(f"{request.param}: error {error:.2e}")
        assert error < LIMITS[precision]

    yield check
    backend.close()
