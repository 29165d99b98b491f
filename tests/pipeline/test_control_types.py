"""ControlNets that have a plain one's tensors and need other arithmetic, beside diffusers."""

import json
import shutil
from functools import cache

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from support.addons import controlnet_file, seeded_controlnet, tiny_controlnet
from support.checkpoints import tiny_file, tiny_pipeline
from support.pipelines import (
    LIMITS,
    assert_same_picture,
    blots,
    difference,
    draw,
    expected,
    force_savings,
    load,
    on_the_cpu_first,
    recast,
)

from impasto import Control, ModelError, RequestError
from impasto.checkpoints.control_type import control_type_of
from impasto.pipeline.conditioning.base import PassContext
from impasto.pipeline.request import Request

PICTURE, SIZE = blots(56, 40), {"width": 56, "height": 40}
HOLE = np.zeros((40, 56), bool)
HOLE[8:32, 16:48] = True
MASK = Image.fromarray(HOLE).convert("L")


@cache
def tiny(device="cpu"):
    return load(tiny_file("sd15"), device)


def got(device="cpu", **settings):
    return draw(tiny(device), rng="cpu", **SIZE | settings)


def oracle(network):
    return recast(tiny_pipeline("sd15"), diffusers.StableDiffusionControlNetPipeline, controlnet=network)


def named(tmp_path, name):
    return shutil.copy(controlnet_file("sd15"), tmp_path / f"{name}.safetensors")


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("control_v11p_sd15_inpaint.pth", "inpaint"),
        ("controlnet11Models_inpaint.safetensors", "inpaint"),
        ("controlnetxlCNXL_ecomxlInpaint.safetensors", "inpaint"),
        ("control_v11p_sd15_inpaint/diffusion_pytorch_model.fp16.safetensors", "inpaint"),
        (f"models--destitech--controlnet-inpaint-dreamer-sdxl/snapshots/{'a1' * 20}", "inpaint-white"),
        ("noobaiInpainting_v10.fp16.safetensors", "inpaint-black"),
        ("controlnet11Models_shuffle.safetensors", "shuffle"),
        ("control_sd15_inpaint_depth_hand_fp16.safetensors", "plain"),
        ("my inpainting tools/control_v11p_sd15_canny.pth", "plain"),
        ("my inpainting tools/canny/diffusion_pytorch_model.safetensors", "plain"),
    ],
)
def test_names_as_download_sites_give_them(tmp_path, path, kind):
    assert control_type_of(tmp_path / path) == kind


def test_a_config_says_that_residuals_are_pooled(tmp_path):
    (tmp_path / "mix.yaml").write_text("model:\n  params:\n    global_average_pooling: True\n")
    (tmp_path / "mix").mkdir()
    (tmp_path / "mix" / "config.json").write_text(json.dumps({"global_pool_conditions": True}))
    paths = ("mix.pth", "mix", "mix/diffusion_pytorch_model.safetensors", "other.pth")
    assert [control_type_of(tmp_path / path) for path in paths] == ["shuffle"] * 3 + ["plain"]


def test_what_cannot_be_run_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"InstantID.*--control-type plain"):
        got(control=Control(named(tmp_path, "control_instant_id_sdxl"), PICTURE))
    for keyword, message in (("type", "inpaint-black"), ("mode", "balanced")):
        with pytest.raises(RequestError, match=f"Unknown control {keyword} 'other'.*{message}"):
            got(control=Control(controlnet_file("sd15"), PICTURE, **{keyword: "other"}))


@pytest.mark.parametrize(("kind", "value"), [(None, -1), ("inpaint-black", 0), ("inpaint-white", 1), ("Tile", None)])
def test_the_hint_is_marked_under_the_jobs_mask(tmp_path, kind, value):
    control = Control(named(tmp_path, "control_v11p_sd15_inpaint"), PICTURE, type=kind)
    settings = tiny().prepare(Request(image=PICTURE, mask=MASK, control=control)).settings
    (network,) = (each for each in settings.conditioners if each.wiring)
    want = np.asarray(PICTURE, np.float32) / 255
    hint = network.hint(PassContext(None, (56, 40), 1, None, None, None, (56, 40), (0, 0)))[0]
    assert np.array_equal(hint, want if value is None else np.where(HOLE[..., None], value, want))


def test_inpainting_a_transparent_hole_equals_diffusers(tmp_path):
    hint = np.where(HOLE[..., None], -1, np.asarray(PICTURE) / 255)
    want = expected(oracle(tiny_controlnet("sd15")), image=torch.tensor(hint).float().permute(2, 0, 1)[None])
    (holed := PICTURE.copy()).putalpha(Image.fromarray(~HOLE).convert("L"))
    path = named(tmp_path, "control_v11p_sd15_inpaint")
    assert_same_picture(got(control=Control(path, holed)), want)
    assert difference(got(control=Control(path, holed, type="inpaint-black")), want) > 10 * LIMITS["f32"]


@on_the_cpu_first
@pytest.mark.parametrize("in_turn", [False, True])
def test_shuffle_equals_diffusers(tmp_path, monkeypatch, in_turn, device):
    force_savings(monkeypatch, in_turn=in_turn)
    want = expected(oracle(seeded_controlnet("sd15", global_pool_conditions=True)), image=PICTURE)
    control = Control(named(tmp_path, "control_v11e_sd15_shuffle_fp16"), PICTURE)
    assert_same_picture(got(device, control=control), want, tiny(device).precision)


@pytest.mark.parametrize("mode", ["prompt", "controlnet"])
def test_modes_weigh_the_residuals_as_a1111_does(mode):
    def weigh(module, arguments, output):
        rows = torch.tensor([mode == "prompt", True]).reshape(2, 1, 1, 1)  # diffusers has the negative first
        *down, middle = (x * rows * 0.825 ** (12 - i) for i, x in enumerate((*output[0], output[1])))
        return down, middle

    with tiny_controlnet("sd15").register_forward_hook(weigh):
        want = expected(oracle(tiny_controlnet("sd15")), image=PICTURE)
    assert_same_picture(got(control=Control(controlnet_file("sd15"), PICTURE, mode=mode)), want)
