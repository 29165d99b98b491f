"""The steps, decodes and jobs that gpu.py times."""

from typing import Literal, NamedTuple

STEPS = 20


class Case(NamedTuple):
    kind: Literal["step", "vae", "job", "control"]
    model: str
    width: int
    height: int
    images: int
    variant: Literal["", "fp8", "portable"] = ""  # portable: the kernels that cards other than Hopper get


CASES = {
    "sd15-step": Case("step", "sd15", 512, 512, 1),
    "sd15-job": Case("job", "sd15", 512, 512, 1),
    "sdxl-step": Case("step", "sdxl", 1024, 1024, 1),
    "sdxl-job": Case("job", "sdxl", 1024, 1024, 1),
    "sdxl-fp8": Case("step", "sdxl", 1024, 1024, 1, "fp8"),
    "vae-512": Case("vae", "sd15", 512, 512, 1),
    "vae-1024": Case("vae", "sd15", 1024, 1024, 1),
    "sd15-batch-512": Case("step", "sd15", 512, 512, 4),
    "sd15-batch-1024": Case("step", "sd15", 1024, 1024, 4),
    "sdxl-portrait": Case("step", "sdxl", 832, 1216, 1),
    "sd15-control": Case("control", "sd15", 512, 512, 1),
    "sdxl-control": Case("control", "sdxl", 1024, 1024, 1),
    "sd15-portable": Case("step", "sd15", 512, 512, 1, "portable"),
    "sdxl-portable": Case("step", "sdxl", 1024, 1024, 1, "portable"),
    "vae-portable": Case("vae", "sd15", 1024, 1024, 1, "portable"),
}
