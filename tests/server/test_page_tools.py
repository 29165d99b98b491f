"""The page's tools in Chromium: the mask editor, and the pickers."""

import io
import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from support.browser import (
    PHONE,
    button,
    choose,
    chromium,
    drop,
    field,
    fill,
    from_menu,
    made_by,
    png,
    reload,
    select,
    unfold,
    visiting,
)
from support.serving import from_base64, to_base64

import impasto
from impasto.pipeline.png_text.syntax import parse_parameters

pytestmark = pytest.mark.full
SMALL = {"width": 64, "height": 64, "steps": 2, "seed": 7}
SEEDS = {"seed": "Seed", "variation_seed": "Variation seed"}
WHITE = Image.new("RGB", (200, 100), "white")
SHAPES = Image.radial_gradient("L").resize((64, 64)).point(lambda level: 255 * (level < 120)).convert("RGB")


@pytest.fixture(scope="module")
def tab():
    with chromium() as tab:
        yield tab


@pytest.fixture
def page(tab, url):
    with visiting(tab, url):
        fill(tab, {name.title(): value for name, value in SMALL.items()})
        yield tab


def edit(page, picture):
    drop(page, "a.png", png(picture), "source")
    button(page, "Edit mask").click()


def at(page, x, y):
    """The place on the screen of one of the mask's pixels."""
    mask = page.locator("#mask")
    box, width = mask.bounding_box(), int(mask.get_attribute("width"))
    return box["x"] + x * box["width"] / width, box["y"] + y * box["width"] / width


def drag(page, start, end, **options):
    page.mouse.move(*at(page, *start))
    end = at(page, *end)
    page.mouse.down(**options)
    page.mouse.move(*end, steps=3)
    page.mouse.up(**options)


def painted(page):
    """The mask that a job would be sent."""
    uri = page.evaluate("async () => (await import('/web/mask.js')).asUri()")
    return np.asarray(from_base64(uri.partition(",")[2]).convert("L")) > 127 if uri else np.zeros((100, 200), bool)


def test_painting_erasing_undoing_and_zooming(page):
    edit(page, WHITE)
    drag(page, (20, 50), (120, 50))
    line = painted(page)
    assert line[50, 20:120].all() and not line[:40].any() and not line[:, 130:].any()
    x, y = at(page, 70, 50)
    shown = Image.open(io.BytesIO(page.screenshot(clip={"x": x - 10, "y": y - 10, "width": 20, "height": 20})))
    assert np.asarray(shown.convert("L")).max() < 200  # on white

    button(page, "Eraser").click()
    drag(page, (60, 20), (60, 80))
    page.keyboard.press("b")
    drag(page, (90, 20), (90, 80), button="right")
    assert list(painted(page)[50, [40, 60, 75, 90]]) == [True, False, True, False]
    button(page, "Undo").dblclick()
    assert np.array_equal(painted(page), line)
    page.keyboard.press("Control+Shift+Z")
    assert list(painted(page)[50, [60, 90]]) == [False, True]
    page.keyboard.press("Control+Z")
    button(page, "Invert").click()
    assert (painted(page) != line).mean() > 0.99
    button(page, "Clear").click()
    assert not painted(page).any()

    page.mouse.move(*(pointed := at(page, 150, 30)))
    page.mouse.wheel(0, -550)
    page.wait_for_function("document.getElementById('mask').getBoundingClientRect().width > 3000")
    assert np.allclose(at(page, 150, 30), pointed, atol=4)
    drag(page, (150, 30), (145, 35), button="middle")
    assert not painted(page).any() and at(page, 150, 30)[0] < pointed[0] - 50
    drag(page, (150, 30), (160, 30))
    assert painted(page)[30, 150:160].all() and painted(page)[:, 155].sum() < line[:, 70].sum() / 2
    page.keyboard.press("Escape")
    expect(page.locator("#source-state")).to_have_text("a.png, masked")

    button(page, "Remove image").click()
    button(page, "Undo").click()
    expect(page.locator("#source-state")).to_have_text("a.png, masked")
    assert painted(page)[30, 150:160].all()


def test_one_finger_paints_and_two_zoom(page):
    page.set_viewport_size(PHONE)
    edit(page, WHITE)
    for name in ("Eraser", "Undo", "Zoom in", "Done"):
        expect(button(page, name)).to_be_in_viewport(ratio=1)
    session = page.context.new_cdp_session(page)

    def touch(*moments):
        """Each moment has the places of the fingers that are down."""
        places = [
            [dict(zip("xy", at(page, *each), strict=True), id=n) for n, each in enumerate(now)] for now in moments
        ]
        for before, now in zip([[], *places], [*places, []], strict=True):
            kind = "touchStart" if len(now) > len(before) else "touchMove" if now else "touchEnd"
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": now})

    touch([(20, 20)], [(40, 20)], [(60, 20)])
    line, width = painted(page), page.locator("#mask").bounding_box()["width"]
    assert line[20, 20:60].all() and not line[40:].any()
    touch([(80, 70)], [(80, 70), (120, 70)], [(70, 70), (130, 70)], [(60, 70), (140, 70)])
    assert np.array_equal(painted(page), line)
    assert page.locator("#mask").bounding_box()["width"] == pytest.approx(2 * width, rel=0.05)


@pytest.mark.parametrize(("size", "area"), [((203, 130), "false"), ((600, 400), "true")])
def test_a_chosen_mask_is_read_as_everywhere_and_the_picture_keeps_its_size(page, size, area):
    (original := Image.new("RGB", size, "blue")).save(scan := io.BytesIO(), "TIFF")  # which no browser reads
    drop(page, "scan.tif", scan.getvalue(), "source")
    button(page, "Edit mask").click()
    choose(page, "Load mask", png(Image.new("RGB", size)))
    expect(page.locator("#editor-problem")).to_contain_text("marks nothing")
    (mask := Image.new("RGBA", size, "black")).paste(
        "red" if area == "true" else (255, 255, 255, 100), (20, 40, 60, 80)
    )
    choose(page, "Load mask", png(mask))
    expect(button(page, "Undo")).to_be_enabled()
    button(page, "Done").click()
    select(page, "Work on", area)
    fill(page, {"Width": 64, "Height": 64})
    changed = np.any(np.asarray(made_by(page)) != np.asarray(original), axis=-1)
    assert changed[40:80, 20:60].mean() > 0.9 and not changed[:, 80:].any()


def test_a_hires_picture_is_retouched_at_its_own_size_and_the_forecast_counts_it(page, http):
    unfold(page, "Hires fix")
    page.get_by_label("Enlarge, then sample again").check()
    first = made_by(page)
    button(page, "Retouch").click()
    expect(button(page, "Done")).to_be_visible()
    drag(page, (20, 20), (40, 20))
    with page.expect_response("**/memory") as forecast:
        button(page, "Done").click()
    plain = SMALL | {"width": 128, "height": 128}
    whole = plain | {"init_images": [to_base64(first)], "mask": to_base64(Image.new("L", first.size, 255))}
    with_image, without = (http.post("/impasto/v1/memory", json=body).json()["total_bytes"] for body in (whole, plain))
    assert forecast.value.json()["total_bytes"] == with_image > without
    second = made_by(page)
    assert "Size: 128x128" in second.info["parameters"]
    changed = np.any(np.asarray(first) != np.asarray(second), axis=-1)
    assert changed[:40].any() and not changed[50:].any()


def test_a_lora_and_a_controlnet_are_picked_kept_and_restored(page, pipe, models):
    fill(page, {"Prompt": "a red circle"})
    unfold(page, "LoRAs")
    button(page, "Add LoRA").click()
    page.get_by_role("searchbox").fill("IN")
    page.keyboard.press("Enter")
    field(page, "Weight of ink").fill("0.5")
    expect(field(page, "Prompt")).to_have_value(prompt := "a red circle <lora:ink:0.5>")
    unfold(page, "ControlNets")
    button(page, "Add ControlNet").click()
    button(page, "edges").click()
    button(page, "Generate").click()
    expect(page.locator("#problem")).to_have_text("Choose a picture for edges, or untick it.")
    choose(page, "Choose the picture of edges", png(SHAPES))
    expect(page.locator("#controls img")).to_be_visible()
    select(page, "Picture", "canny")
    page.locator("#controls summary").click()
    fill(page, {"Weight": 0.7, "End": 0.6, "Low threshold": 50})
    select(page, "Favour", "prompt")
    expect(page.locator("#forecast")).to_contain_text("iB")
    reload(page)
    settings = {"weight": 0.7, "end": 0.6, "preprocessor": "canny:50:200", "mode": "prompt"}
    control = impasto.Control(models / "ControlNet" / "edges.safetensors", SHAPES, **settings)
    assert np.array_equal(made_by(page), want := pipe.generate(prompt, control=control, **SMALL).images[0])

    for title in ("LoRAs", "ControlNets"):
        unfold(page, title)
    fill(page, {"Weight": 99})
    page.get_by_role("checkbox", name="edges").uncheck()
    button(page, "Remove ink").click()
    assert np.array_equal(made_by(page), pipe.generate("a red circle", **SMALL).images[0])
    page.locator("#gallery button").last.click()
    from_menu(page, "Reuse settings")
    expect(page.locator("#controls-state")).to_have_text("edges")
    assert np.array_equal(made_by(page), want)


def reworked(page, action, submit, count=1, **values):
    button(page, action).click()
    fill(page, values)
    return made_by(page, submit, count)


def test_vary_upscale_and_extend_follow_the_picture_and_not_the_form(page, pipe):
    fill(page, {"Prompt": "a red circle", "Guidance": 3})
    made_by(page)
    fill(page, {"Prompt": "a star", "Steps": 999})
    look = {"prompt": "a red circle", "steps": 2, "cfg_scale": 3}

    def assert_made(picture, **settings):
        fields = parse_parameters(picture.info["parameters"])[2]
        seeds = {name: int(fields[key]) for name, key in SEEDS.items() if key in fields}
        assert np.array_equal(picture, pipe.generate(**look, **seeds | settings).images[0])

    varied = reworked(page, "Vary", "Make variations", Variations=1)
    assert_made(varied, width=64, height=64, seed=7, variation_strength=0.1)
    again = reworked(page, "Vary", "Make variations")
    assert_made(again, image=varied, strength=0.38)
    wider = reworked(page, "Extend", "Extend this picture")
    assert_made(wider, image=again, outpaint=(16, 0, 16, 0), mask_blur=4)
    larger = reworked(page, "Upscale", "Upscale this picture", Times=1.5)
    assert_made(larger, image=wider, hires_scale=1.5)
    expect(field(page, "Prompt")).to_have_value("a star")

    for result, start in ((wider, again), (larger, wider)):
        drop(page, "result.png", png(result, result.info["parameters"]))
        expect(page.locator("#notice-text")).to_contain_text("It was made from another image")
        expect(page.locator("#notice-text")).not_to_contain_text("Not restored")
        choose(page, "Choose image", png(start), name := f"{start.width}.png")
        expect(page.locator("#source-state")).to_have_text(name)
        assert np.array_equal(made_by(page), result)


def test_the_forms_further_settings_reach_the_job_and_come_back(page, pipe):
    for title in ("Hires fix", "Guidance extras", "More"):
        unfold(page, title)
    page.get_by_label("Enlarge, then sample again").check()
    page.get_by_text("Another size or prompt").click()
    fill(page, {"Hires width": 96, "Hires height": 80, "Hires prompt": "a star", "Tile size": 64})
    fill(page, {"Variation": 0.2, "Variation seed": 2**53 + 1})
    settings = {"hires_width": 96, "hires_height": 80, "hires_prompt": "a star", "tile_size": 64}
    settings |= {"variation_strength": 0.2, "variation_seed": 2**53 + 1}
    select(page, "Sampler", "Euler CFG++")
    page.get_by_label("FreeU").check()
    select(page, "Version", "2, as in Forge")
    fill(page, {"PAG scale": 2, "CFG rescale": 0.5, "S2": 0.4, "Step cache": 0.1})
    settings |= {
        "sampler": "euler_cfg++",
        "pag_scale": 2,
        "cfg_rescale": 0.5,
        "freeu": (1.3, 1.4, 0.9, 0.4),
        "freeu_version": 2,
        "step_cache": 0.1,
    }
    assert np.array_equal(made_by(page), want := pipe.generate("", **SMALL, **settings).images[0])
    page.evaluate("localStorage.clear()")
    reload(page)
    from_menu(page, "Reuse settings")
    expect(page.locator("#notice-text")).to_have_text(re.compile(r"Restored the settings of [\w-]+\.png\.$"))
    assert np.array_equal(made_by(page), want)
