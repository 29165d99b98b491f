"""Whole jobs on the published architectures, from single files. Run with -s to see the errors.

On a card the pictures have their native size and the oracle runs there in float32. On the CPU they are small.
"""

import gc

import numpy as np
import pytest
import torch
from support.checkpoints import write_single_file
from support.oracles import seeded_pipeline
from support.pipelines import CARD, LIMITS, PROMPT, QUICK, Watch, build_engine, difference, expected, load

NATIVE_SIZES = {"sd15": 512, "sd21": 768, "sdxl": 1024}
ODD_SIZES = [(544, 408), (648, 920), (984, 680)]
SETTINGS = {"steps": 2, "negative_prompt": "blurry"}


@pytest.mark.parametrize("name", NATIVE_SIZES)
@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.full), CARD])
def test_pictures(device, name, tmp_path, request):
    sizes = [(NATIVE_SIZES[name],) * 2 if device == "cuda" else (136, 104)]
    if dynamic := (name, device) == ("sdxl", "cuda"):
        sizes += ODD_SIZES
    oracle = seeded_pipeline(name, full=True, device=device)
    path = write_single_file(oracle, tmp_path / f"{name}.safetensors")
    request.addfinalizer(path.unlink)  # gigabytes, which pytest would keep
    wanted = [expected(oracle, width=width, height=height, **SETTINGS) for width, height in sizes]
    del oracle
    gc.collect()
    torch.cuda.empty_cache()

    errors = []
    with load(path, device, threads=None) as pipe:
        engine = build_engine(pipe, "name=wide,size=408:1024:1024").name if dynamic else None
        watch, limit = Watch(pipe), LIMITS[pipe.precision]
        for (width, height), want in zip(sizes, wanted, strict=True):
            result = pipe.generate(PROMPT, **QUICK | SETTINGS | {"width": width, "height": height, "rng": "cpu"})
            assert result.passes[0].engine == engine
            assert want.std() > 10
            errors.append(difference(np.stack(result.images), want))
            print(f"{name} {width}x{height} on {device} in {pipe.precision}: {errors[-1]:.3f} of 255 (limit {limit})")
            print(*(f"  {note}\n" for note in result.notes if note.startswith("Kernel")), end="")
        assert watch.calls.count("load") == (4 if name == "sdxl" else 3)
        assert not {"measure", "compile"} & set(watch.calls)
    assert max(errors) < limit
