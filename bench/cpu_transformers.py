"""Times a step of FLUX.2 klein 4B on the CPU, beside other programs. docs/performance-cpu.md gives the results.

The model has its full width but only one double and four single blocks, since OpenVINO cannot hold all 25.
"""

import argparse
from pathlib import Path

from cpu_files import CACHE, CUT_KLEIN
from cpu_programs import Impasto, OpenVino, StableDiffusionCpp, Work
from cpu_speed import Entry, describe, race, report

from impasto.backends.cpu.processor import usable_cpus

PROGRAMS = {
    "f32": Entry("Impasto, float32", Impasto()),
    "bf16": Entry("Impasto, bfloat16", Impasto("bf16")),
    "int8": Entry("Impasto, int8", Impasto("int8")),
    "int8-q8_0": Entry("Impasto, int8 from q8_0", Impasto("int8", type="q8_0")),
    "openvino": Entry("OpenVINO, float32", OpenVino()),
    "openvino-bf16": Entry("OpenVINO, bfloat16", OpenVino("bf16")),
    "sdcpp": Entry("stable-diffusion.cpp, q8_0", StableDiffusionCpp("q8_0")),
    "sdcpp-plain": Entry("stable-diffusion.cpp, q8_0, no flash attention", StableDiffusionCpp("q8_0", False)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="+", choices=PROGRAMS, help="ratios are to the first")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--size", type=int, default=512, help="in pixels")
    parser.add_argument("--threads", type=int, default=usable_cpus())
    parser.add_argument("--cache", type=Path, default=CACHE, help="where seeded and converted models are kept")
    parser.add_argument("--pause", action="store_true", help="wait for Enter between loading and timing")
    options = parser.parse_args()

    describe(options.threads)
    entries = [PROGRAMS[name] for name in options.programs]
    work = Work(CUT_KLEIN, "unet", options.size, options.threads, options.cache)
    report(entries, race(entries, work, options.rounds, pause=options.pause))


if __name__ == "__main__":
    main()
