"""The installed TensorRT or TensorRT-RTX on a real card: `python tools/check.py --tensorrt`."""

import pytest
from support.loras import write_lora
from support.tensorrt_jobs import HIRES, LONG, build, difference, load

from impasto.checkpoints.loading import open_checkpoint


@pytest.mark.tensorrt
@pytest.mark.parametrize("more", [(), ("--no-refit",)], ids=["refitted", "built in"])
def test_on_a_card(more, tmp_path):
    write_lora(tmp_path / "ink.safetensors", open_checkpoint(None).architecture)
    with load("f16", lora_dir=tmp_path) as pipe:  # first, so that a missing card costs no build
        build(*more, precision="f16")
        for prompt in ["a red circle", LONG] + ["a red circle <lora:ink:1>"] * (not more):
            result = pipe.generate(prompt, **HIRES)
            assert [each.engine for each in result.passes] == ["small", "large"]
            assert difference(result, prompt, tmp_path, **HIRES) < 2.5
