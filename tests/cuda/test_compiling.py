"""Every kernel compiles for the cards that it is meant for, and fits their shared memory. No card is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.cards import imaginary_card
from support.ptx import unwritten_registers

from impasto.backends.cuda.backend import CudaBackend
from impasto.backends.cuda.hopper import attention, eight_bit_attention, product
from impasto.backends.cuda.hopper.tiling import TILES, Tile
from impasto.backends.cuda.modules import Module
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.pipeline.stages import DenoiserCall, DenoiserStage, VaeStage
from impasto.runtime.planner import Planner

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # the most that one block can have
F16, BF16 = torch.float16, torch.bfloat16
# Between them, these take every branch of the sources.
HOPPER = {
    "together": (product.module, Tile(80, 1, False), BF16),
    "alternating": (product.module, Tile(160, 2, True), F16),
    "gate and tanh gelu": (product.module, Tile(80, 1, False), BF16, product.Extras(has_gate=True, gelu_tanh=True)),
    "head and a half": (product.module, Tile(192, 1, True), BF16, product.Extras(rotates=True, wide=True, adds=True)),
    "layer norm": (product.module, Tile(80, 1, False), F16, product.Extras(norms=True)),
    "fp8": (product.module, Tile(80, 1, False), F16, product.Extras(fp8=True)),
    "int8": (product.module, Tile(80, 1, True), BF16, product.Extras(int8=True)),
    "halo": (product.module, Tile(128, 2, True, halo=True), BF16),
    "thin": (product.module, Tile(8, 1, False, halo=True), F16),
    "halved attention": (attention.module, attention.Blocking(2, 128, 3, 2, halves=True), 40, F16),
    "narrow attention": (attention.module, attention.LARGEST, attention.NARROW_HEAD, F16),
    "cross-attention": (attention.module, attention.Blocking(2, 80, 2, 1, guesses=False), 160, BF16),
    "persistent attention": (attention.persistent_module, BF16),
    "rounded heads": (eight_bit_attention.rounding_module, F16),
    "8-bit attention": (eight_bit_attention.attention_module, BF16),
    "wide attention": (attention.module, attention.WIDE, attention.WIDE_HEAD, BF16),
}
EVERY_TILE = [pytest.param((product.module, tile, F16), id=str(tile), marks=pytest.mark.full) for tile in TILES]


def compile_kernels(cache, *arguments):
    """By capability, the shared memory of each kernel. Triton's warnings are errors."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    printed = subprocess.run(
        [sys.executable, "-m", "support.compile_kernels", "sd15", *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env=environment | {"TRITON_CACHE_DIR": str(cache)},
        stdout=subprocess.PIPE,
        check=True,
    ).stdout
    return {int(capability): needs for capability, needs in json.loads(printed).items()}


@pytest.fixture(scope="module", params=["dealt", pytest.param("all", marks=pytest.mark.full)])
def triton_needs(request, tmp_path_factory):
    return compile_kernels(tmp_path_factory.mktemp("triton"), "f16", request.param, *SHARED_KIB)


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_triton_kernels_fit(triton_needs, capability):
    needs = triton_needs[capability]
    assert len(needs) > 3
    rounded = {kernel.split()[0] for kernel in needs if kernel.startswith("_matmul:")}
    assert rounded == ({"_matmul:int8"} if capability < 89 else set() if capability == 90 else {"_matmul:fp8"})
    assert imaginary_card(divmod(capability, 10)).shared_bytes == SHARED_KIB[capability] << 10
    assert not {kernel: nbytes for kernel, nbytes in needs.items() if nbytes > SHARED_KIB[capability] << 10}


@pytest.mark.full
@pytest.mark.parametrize("capability", [80, 86, 89, 120])
def test_the_transformers_8_bit_products_fit(capability, tmp_path):
    """With another release of Triton first on PYTHONPATH, this checks that one."""
    needs = compile_kernels(tmp_path, "bf16", "bytes", capability)[capability]
    for kind in ("int8", "fp8")[: 1 + (capability >= 89)]:
        own = " ".join(kernel for kernel in needs if kernel.startswith(f"_matmul:{kind}"))
        assert all(word in own for word in ("=silu", "=gelu_tanh", "rotations", "gate residual", "BN=256"))
    assert {"_round_heads", "_eight_bit_attention"} <= {kernel.split()[0] for kernel in needs}
    assert max(needs.values()) <= SHARED_KIB[capability] << 10, needs


def test_no_kernel_keeps_a_launcher_that_a_pools_thread_loaded(monkeypatch):
    triton = pytest.importorskip("triton")
    from impasto.backends.cuda.triton_kernels.common import TritonLaunch

    driver, run = mock.Mock(), mock.PropertyMock()
    monkeypatch.setattr(triton.runtime, "driver", driver)
    launch = TritonLaunch(imaginary_card((9, 0)), None, (1,))
    launch.binary = mock.Mock(spec=["src", "metadata"])
    type(launch.binary).run = run
    launch.link()
    driver.active.launcher_cls.assert_called_once_with(launch.binary.src, launch.binary.metadata)
    run.assert_not_called()


@pytest.mark.parametrize("kernel", [*(pytest.param(kernel, id=name) for name, kernel in HOPPER.items()), *EVERY_TILE])
@pytest.mark.usefixtures("nvrtc_installed")
def test_hopper_kernels_compile_and_write_each_register_before_reading_it(kernel):
    make, *settings = kernel
    module = make(*settings)
    assert module.cubin().startswith(b"\x7fELF")
    assert not unwritten_registers(module)
    assert module.shared_bytes <= SHARED_KIB[90] << 10


@pytest.mark.parametrize(("start", "is_found"), [("", True), ("= 0", False)])
@pytest.mark.usefixtures("nvrtc_installed")
def test_a_value_that_a_loop_carries_without_a_start_is_found(start, is_found):
    source = f"""extern "C" __global__ void ring(volatile int* slots, int steps) {{
      int last {start};
      #pragma unroll 1
      for (int step = 0; step < steps; ++step) {{
        if (slots[step] < step) slots[last] = 0;
        last = slots[step];
      }}
    }}"""
    assert bool(unwritten_registers(Module("ring", source, 1, 0))) == is_found


@pytest.mark.parametrize("capability", [(8, 6), (9, 0)])
@pytest.mark.parametrize(
    ("model", "stage", "peer_mib"),
    [
        ("sd15", DenoiserStage(ARCHITECTURES["sd15"], "f16", 1, 64, 64, (DenoiserCall(77, True),)), 95),
        ("sdxl", DenoiserStage(ARCHITECTURES["sdxl"], "f16", 1, 128, 128, (DenoiserCall(77, True),)), 339),
        ("sd15", VaeStage(ARCHITECTURES["sd15"], "f16", 64, 64), 320),
        ("sd15", VaeStage(ARCHITECTURES["sd15"], "f16", 128, 128), 1280),
    ],
)
def test_the_arena_is_under_compiled_diffusers_activations(capability, model, stage, peer_mib):
    backend = CudaBackend(imaginary_card(capability, cublas=True, cudnn=True))
    plan = Planner(backend).plan(stage).plan
    assert "torch" not in {call.kernel for call in plan.calls()}  # whose temporaries the arena would not count
    assert plan.arena_bytes <= peer_mib << 20
