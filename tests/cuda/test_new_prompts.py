"""A prompt of another length compiles nothing: what Triton and NVRTC would be given is the same for all lengths."""

from dataclasses import replace

import pytest
import torch
from support.cards import imaginary_card

from impasto.backends.cuda import dispatch
from impasto.backends.cuda.modules import ModuleLaunch
from impasto.backends.cuda.sample_sites import empty_site
from impasto.families.base import DenoiserShape
from impasto.families.registry import published
from impasto.graph.passes import optimise
from impasto.graph.signature import signature
from impasto.models.qwen import qwen


def triton_key(launch):
    """Triton specialises on types, on constants, and on whether an integer is 1 or it or an address divides by 16."""
    options = getattr(launch.kernel, "kwargs", None) or vars(launch.kernel)  # the interpreter keeps them apart

    def seen(name, argument):
        if isinstance(argument, torch.Tensor):
            return argument.dtype, argument.storage_offset() * argument.itemsize % 16 == 0
        if isinstance(argument, int) and name not in (options.get("do_not_specialize") or ()):
            return argument == 1, argument % 16 == 0
        return type(argument)

    return launch.kernel, *map(seen, launch.kernel.arg_names, launch.arguments), *launch.constants.items()


def compiled(graph, card):
    found = set()
    for op in {signature(op): op for op in optimise(graph, lambda op: dispatch.accepts(op, "bf16", card)).ops}.values():
        kernel = dispatch.candidates(op, "bf16", card)[0]
        for launch in kernel.launches(empty_site(op, "bf16", card, kernel.scratch_bytes)):
            if isinstance(launch, ModuleLaunch):
                found |= launch.modules
            elif hasattr(launch, "constants"):
                found.add(triton_key(launch))
    return found


@pytest.mark.parametrize("capability", [(8, 9), (9, 0)])
@pytest.mark.parametrize("cells", [(128, 128), (66, 90)])
def test_z_image_and_its_encoder(capability, cells):
    card, architecture = imaginary_card(capability, cublas=True), published()["z-image"][0]
    shallow = replace(architecture, config=replace(architecture.config, blocks=1, refiner_blocks=1))
    (encoder,) = architecture.encoders()
    for graphs in (
        [shallow.denoiser(DenoiserShape(1, *cells, rows)) for rows in range(32, 513, 32)],
        [qwen(encoder.config, length, (1,)) for length in {*map(encoder.length, range(1, 513))}],
    ):
        first, *others = (compiled(graph, card) for graph in graphs)
        assert len(first) > 5
        assert all(other == first for other in others)
