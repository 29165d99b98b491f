"""How long a rank-32 LoRA takes to swap, and whether steps stay as fast: python bench/gpu_lora.py"""

import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from gpu_models import PROMPT, checkpoint
from gpu_timing import step_milliseconds
from support.loras import write_lora

from impasto.families.sd.architecture import ARCHITECTURES
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.pipeline import Pipeline

FILES = 6


def swaps(model: str, size: int, folder: Path) -> None:
    paths = [folder / f"{model}-{number}.safetensors" for number in range(FILES)]
    for number, path in enumerate(paths):
        write_lora(path, ARCHITECTURES[model], rank=32, seed=number)
    with Pipeline(ModelOnDevice.open(Model.of(checkpoint(model)), DeviceOptions("cuda")), None) as pipe:
        job = partial(pipe.generate, PROMPT, width=size, height=size, steps=1)

        def swap(loras: dict[Path, float]) -> float:
            """The seconds by which a job that changes to `loras` outlasts the same job straight after it."""
            times = [time.perf_counter()]
            for _ in range(2):
                job(loras=loras)
                times.append(time.perf_counter())
            return 2 * times[1] - times[0] - times[2]

        job()
        first, *others = (swap({path: 1.0}) for path in paths)
        new = statistics.median(others)
        strength = statistics.median([swap({paths[-1]: weight}) for weight in (0.2, 0.4, 0.6)])
        removal = swap({})
        rounds = [[step_milliseconds(partial(job, loras=each), 10) for each in ({}, {paths[0]: 1})] for _ in range(3)]
    plain, merged = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{model}: to another file {new:.3f} s, to another strength "
        f"{strength:.3f} s, off {removal:.3f} s, the first of all {first:.2f} s; "
        f"a step {merged:.2f} ms with one and {plain:.2f} without",
        flush=True,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["IMPASTO_HOME"] = home
        swaps("sd15", 512, Path(home))
        swaps("sdxl", 1024, Path(home))
