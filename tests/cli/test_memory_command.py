import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from impasto.tensors.files.tensor_file import FileTensor

MIB = 1 << 20
CPU = ("--device", "cpu", "--precision", "f32", "-t", "2")
LIMITS = [
    ("sd15", "unet", 256, 22),
    ("sd15", "unet", 384, 40),
    ("sd15", "unet", 512, 64),
    ("sdxl", "unet", 256, 22),
    ("sdxl", "unet", 384, 40),
    ("sdxl", "unet", 512, 64),
    ("sdxl", "unet", 1024, 210),
    ("sd15", "vae", 512, 272),
]


def one_row(impasto, model, network, side, conv="winograd"):
    shape = ("-W", side, "-H", side, "--cfg-scale", "1")
    return impasto.json("memory", "-m", model, "--network", network, *shape, "--conv", conv, *CPU)


def documented(label):
    """A row of the table in docs/memory.md, in the order of LIMITS."""
    text = (Path(__file__).parents[2] / "docs" / "memory.md").read_text(encoding="utf-8")
    row = next(line for line in text.splitlines() if line.startswith(f"| {label}"))
    return [float(cell.strip("* ")) for cell in row.split("|")[2:-1]]


@pytest.mark.parametrize(("model", "network", "side", "limit"), LIMITS)
def test_winograd_keeps_to_its_limit_and_never_takes_more_than_im2col(impasto, model, network, side, limit):
    found = one_row(impasto, model, network, side)
    assert found["compute_bytes"] <= limit * MIB
    assert found["compute_bytes"] <= one_row(impasto, model, network, side, "im2col")["compute_bytes"]
    column = LIMITS.index((model, network, side, limit))
    assert found["compute_bytes"] / MIB == pytest.approx(documented("**Impasto")[column], rel=0.03)
    assert found["conditioning_bytes"] / MIB == pytest.approx(documented("Impasto's conditioning")[column], rel=0.03)


@pytest.mark.parametrize(("model", "network"), [("sd15", "unet"), ("sdxl", "unet"), ("sd15", "vae")])
def test_memory_grows_with_the_pixels_and_not_their_square(impasto, model, network):
    found = [one_row(impasto, model, network, side)["compute_bytes"] for side in (512, 1024, 2048)]
    assert all(3 < larger / smaller < 4.1 for smaller, larger in pairwise(found))


def test_the_figures_follow_from_the_architecture(impasto):
    one = one_row(impasto, "sd15", "unet", 256)
    assert one["weights_bytes"] == pytest.approx(2 * 859_520_964, rel=0.005)
    keys_and_values = 2 * 77 * 4 * (5 * 320 + 5 * 640 + 6 * 1280)
    assert keys_and_values < one["conditioning_bytes"] < 1.5 * keys_and_values
    guided = impasto.json("memory", "-m", "sd15", "--network", "unet", "-W", "256", "-H", "256", *CPU)
    assert guided["conditioning_bytes"] > one["conditioning_bytes"] + keys_and_values
    assert guided["compute_bytes"] > one["compute_bytes"] and guided["weights_bytes"] == one["weights_bytes"]


def test_a_whole_job_holds_all_weights_and_the_largest_buffer_and_reads_none(impasto, monkeypatch):
    monkeypatch.setattr(FileTensor, "read_into", lambda *_: pytest.fail("a weight was read"))
    found = impasto.json("memory", *CPU)
    parts = found["networks"].values()
    assert list(found["networks"]) == ["text_encoder", "unet", "vae"]
    assert found["networks"].keys() == impasto.json("inspect")["networks"].keys()
    assert found["weights_bytes"] == sum(part["weights_bytes"] for part in parts)
    assert found["arena_bytes"] == max(part["arena_bytes"] for part in parts)
    kinds = ("weights", "compute", "conditioning", "reserve")
    assert found["total_bytes"] == sum(found[f"{kind}_bytes"] for kind in kinds)
    text = impasto("memory", *CPU).out
    assert re.search(rf"Compute buffer +{found['compute_bytes'] / MIB:.1f} MiB", text) and found["peak"] in text


def test_a_cap_shows_what_is_given_up_or_the_least_that_fits(impasto):
    capped = impasto("memory", "-m", "sd15", "--max-memory", "2GiB", *CPU, "--json")
    assert capped.json["total_bytes"] <= 2 << 30 and "released when its stage ends" in capped.err
    streamed = impasto("memory", "-m", "sd15", "--max-memory", "512MiB", *CPU, "--json")
    assert 460 * MIB < streamed.json["total_bytes"] <= 512 * MIB and "read from the file" in streamed.err
    assert "needs at least" in impasto.refused("memory", "--max-memory", "1MiB", *CPU)


def test_the_plot_shows_the_plan_and_marks_its_peak(impasto):
    found = impasto.json(
        "memory", "-m", "sd15", "--network", "vae", "-W", "128", "-H", "128", "--plot", "plan.png", *CPU
    )
    with Image.open(found["plot"]) as image:
        red, green, blue = np.asarray(image, np.int16)[150:770, 100:1560].transpose(2, 0, 1)
    filled = np.ptp([red, green, blue], axis=0) > 40
    (marked,) = np.nonzero(((red > 180) & (green < 60)).mean(axis=0) > 0.9)
    assert 0 < len(marked) <= 3
    heights = filled.sum(axis=0)
    beside = heights[marked[0] - 2]
    # This plan has no gaps at its peak, so the boxes there reach the top of the arena; the first calls are tiny.
    assert beside > 0.85 * len(filled) and beside > 0.95 * np.delete(heights, marked).max()
    assert heights[:100].max() < 0.15 * len(filled)
    assert "plan.png exists and is kept" in impasto("memory", "--plot", "plan.png", *CPU).err


@pytest.mark.parametrize(
    ("flags", "says"),
    [("--network clip", "unet or vae"), ("--plot a.svg", "Name a .png"), ("-m sd15 --vae a", "needs a checkpoint")],
)
def test_bad_values_are_named(impasto, flags, says):
    assert says in impasto.refused("memory", *CPU, *flags.split())


def test_samplers_and_hires_prompts_that_add_rows_are_counted(impasto):
    def conditioning(*flags):
        return impasto.json("memory", "-W", "64", "-H", "64", "--network", "unet", *flags, *CPU)["conditioning_bytes"]

    guided, hires = conditioning("--cfg-scale", "7"), ("--hires-scale", "2")
    assert conditioning("--cfg-scale", "1", "--sampler", "euler_cfg++") == guided > conditioning("--cfg-scale", "1")
    assert conditioning(*hires, "--hires-prompt", "red " * 100) > conditioning(*hires)
