"""A prompt of another length compiles nothing: what Triton and NVRTC would be given is the same for all lengths."""

from dataclasses import replace

import pytest
from support.cards import imaginary_card
from support.compiled import compiled_for

from impasto.families.base import DenoiserShape
from impasto.families.registry import published
from impasto.models.qwen import qwen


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
        first, *others = (compiled_for(graph, card, "bf16") for graph in graphs)
        assert len(first) > 5
        assert all(other == first for other in others)
