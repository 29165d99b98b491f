"""What gpu.py times, and how many times faster than the peer Impasto aims to be."""

from typing import Literal, NamedTuple

STEPS = 20


class Case(NamedTuple):
    kind: Literal["step", "vae", "job", "control"]
    model: str
    width: int
    height: int
    images: int
    target: float | None
    variant: Literal["", "fp8", "portable"] = ""  # portable: the kernels that cards other than Hopper get


CASES = {
    "sd15-step": Case("step", "sd15", 512, 512, 1, 1.35),
    "sd15-job": Case("job", "sd15", 512, 512, 1, 1.4),
    "sdxl-step": Case("step", "sdxl", 1024, 1024, 1, 1.25),
    "sdxl-job": Case("job", "sdxl", 1024, 1024, 1, 1.3),
    "sdxl-fp8": Case("step", "sdxl", 1024, 1024, 1, 1.45, "fp8"),
    "vae-512": Case("vae", "sd15", 512, 512, 1, 1.9),
    "vae-1024": Case("vae", "sd15", 1024, 1024, 1, 2.3),
    "sd15-batch-512": Case("step", "sd15", 512, 512, 4, 1.2),
    "sd15-batch-1024": Case("step", "sd15", 1024, 1024, 4, 1.2),
    "sdxl-portrait": Case("step", "sdxl", 832, 1216, 1, 1.2),
    "sd15-control": Case("control", "sd15", 512, 512, 1, 1.2),
    "sdxl-control": Case("control", "sdxl", 1024, 1024, 1, 1.2),
    "sd15-portable": Case("step", "sd15", 512, 512, 1, None, "portable"),
    "sdxl-portable": Case("step", "sdxl", 1024, 1024, 1, None, "portable"),
    "vae-portable": Case("vae", "sd15", 1024, 1024, 1, None, "portable"),
}
