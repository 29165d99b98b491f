"""The page in Chromium. Any script error or breach of the content policy fails a test."""

import io
import re
import shutil
import sys
import time
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from support.browser import (
    PHONE,
    button,
    choose,
    chromium,
    downloaded,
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
from support.serving import serving, to_base64, until

from impasto.pipeline.png_text.embedded import exif_with
from impasto.pipeline.sampling_pass import SamplingPass

MARKUP = "<img src=x onerror=alert(1)><b>bold"
BLUE = Image.new("RGB", (96, 64), "blue")
# A picture as version 1 of the gallery, which was kept in the browser, stored it.
OLD_GALLERY = """(text) => new Promise((resolve) => {
    const blob = new Blob([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], { type: "image/png" });
    indexedDB.open("impasto", 1).onsuccess = ({ target }) => {
        const store = target.result.transaction("pictures", "readwrite").objectStore("pictures");
        store.put({ blob, seed: "5", prompt: "an old fox", caption: "Seed 5", id: 1767000000000 }).onsuccess = resolve;
    };
})"""


@pytest.fixture(scope="module")
def tab():
    """One for all tests, since a new one costs more than most of them."""
    with chromium() as tab:
        yield tab


@pytest.fixture
def page(tab, url):
    with visiting(tab, url):
        fill(tab, {"Width": 64, "Height": 64, "Steps": 2})
        yield tab


@pytest.fixture
def paced(monkeypatch):
    """Steps wait, or a long job would take a whole core for as long as the browser takes to look."""
    run = SamplingPass.run
    monkeypatch.setattr(SamplingPass, "run", lambda *arguments: (time.sleep(0.1) or x for x in run(*arguments)))


def test_generating_by_keyboard_then_stopping(page, pipe, served, paced):
    field(page, "Prompt").focus()
    page.keyboard.insert_text(MARKUP)
    fill(page, {"Seed": (seed := 2**53 + 1)})
    page.keyboard.press("Control+Enter")
    expect(page.locator("#facts")).to_contain_text(f"Seed {seed}")
    expect(page.locator("#picture")).to_have_attribute("alt", MARKUP)
    assert np.array_equal(downloaded(page), pipe.generate(MARKUP, width=64, height=64, steps=2, seed=seed).images[0])

    fill(page, {"Steps": 500})
    button(page, "Generate").press("Enter")
    expect(page.locator("#picture")).to_have_attribute("alt", "Preview")
    expect(page.locator("#status")).to_have_text(re.compile(r"Sampling 64x64, \d+ of 500"))
    (job,) = served[1].jobs.all
    page.reload()
    expect(page.locator("#picture")).to_have_attribute("alt", "Preview")
    assert served[1].jobs.all == [job]
    button(page, "Stop").press("Enter")
    expect(page.locator("#notice-text")).to_have_text("Stopped.")
    expect(button(page, "Generate")).to_be_focused()
    until(lambda: job.stopped)

    page.reload()
    expect(page.locator("#gallery img")).to_have_attribute("alt", MARKUP)
    expect(field(page, "Prompt")).to_have_value(MARKUP)
    fill(page, {"Steps": 501})
    expect(page.locator("#forecast")).to_have_text("Steps must be a whole number from 1 to 500.")


def test_building_two_profiles_changes_the_choice(page):
    fill(page, {"Width": 32, "Height": 32})
    unfold(page, "Hires fix")
    page.get_by_label("Enlarge, then sample again").check()
    tags = page.locator("#passes .tag")
    expect(tags).to_have_text(["default kernels"] * 2)
    expect(page.locator("#memory")).to_contain_text("Weights")

    page.get_by_role("link", name="Engines").click()
    page.get_by_role("checkbox", name="more/other").check()
    page.get_by_label("Profiles").fill("name=small,size=32:32:64\nname=large,size=32:64:64")
    button(page, "Build").click()
    expect(page.locator("#build-status")).to_have_text("2 engines are ready.")
    expect(tags).to_have_text(["small", "large"])
    expect(page.locator("#map .range")).to_have_count(2)
    centres = [
        sorted((round(box["x"] + box["width"] / 2), round(box["y"] + box["height"] / 2)) for box in boxes)
        for boxes in (
            [each.bounding_box() for each in page.locator(f"#map .{kind}").all()] for kind in ("best", "request")
        )
    ]
    assert np.allclose(*centres, atol=1)

    button(page, "Pin large").press("Enter")
    expect(tags).to_have_text(["large", "large"])
    expect(button(page, "Unpin large")).to_be_focused()
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Remove large").click()
    expect(tags).to_have_text(["small", "small"])

    page.get_by_role("link", name="Generate").click()
    made_by(page)
    page.get_by_role("link", name="Engines").click()
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Remove small").click()
    expect(tags).to_have_text(["default kernels"] * 2)
    expect(page.locator("#facts")).to_contain_text("engine small")

    page.set_viewport_size({"width": 360, "height": 740})
    for view in ("Engines", "Generate"):
        page.get_by_role("link", name=view).click()
        expect(page.locator(f"#{view.lower()}-view")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_dropped_png_restores_its_settings_and_a_painted_mask_limits_the_change(page):
    settings = "Steps: 3, Sampler: DPM++ 2M Karras, CFG scale: 4.5, Seed: 11, Size: 96x64, Model: other"
    settings += ", Face restoration: GFPGAN, ENSD: 31337, Prediction: v, Noise Schedule: Zero Terminal SNR"
    drop(page, f"{MARKUP}.png", data := png(BLUE, f"{MARKUP}\nNegative prompt: grey\n{settings}"))
    said = f"Restored the settings of {MARKUP}.png. Not restored: Face restoration: GFPGAN."
    expect(page.locator("#notice-text")).to_have_text(said)

    drop(page, MARKUP, data, "source")
    expect(page.locator("#source-state")).to_have_text(MARKUP)
    button(page, "Edit mask").click()
    page.get_by_role("slider", name="Size").fill("120")
    box = page.locator("#mask").bounding_box()
    page.mouse.click(box["x"] + box["width"] / 4, box["y"] + box["height"] / 2)
    until(lambda: page.evaluate("async () => Boolean(await (await import('/web/archive.js')).recall('mask'))"))
    reload(page)
    picture = made_by(page)
    expect(page.locator("[name=noise_seed_delta]")).to_have_value("31337")
    expected = "Steps: 3, Sampler: DPM++ 2M, Schedule type: Karras, Noise Schedule: Zero Terminal SNR, CFG scale: 4.5"
    expected += ", Seed: 11, Size: 96x64, Model: other, Prediction: v"
    assert picture.info["parameters"].startswith(f"{MARKUP}\nNegative prompt: grey\n{expected}")
    changed = np.any(np.asarray(picture) != (0, 0, 255), axis=-1)
    assert changed[32, 24] and not changed[:, 48:].any()


def test_a_field_that_is_hidden_or_off_never_blocks_a_job_and_a_wrong_one_is_named(page):
    problem = page.locator("#problem")
    unfold(page, "Hires fix")
    page.get_by_label("Enlarge, then sample again").check()
    fill(page, {"Scale": 20})
    page.get_by_label("Enlarge, then sample again").uncheck()
    drop(page, "blue.png", png(BLUE), "source")
    fill(page, {"Strength": 75})
    page.get_by_text("Start image").first.click()
    button(page, "Generate").click()
    expect(problem).to_have_text("Strength must be a number from 0 to 1.")
    expect(field(page, "Strength")).to_be_focused()
    button(page, "Remove image").click()
    expect(field(page, "Width")).to_have_value("64")
    reload(page)
    assert made_by(page).size == (64, 64)

    for size, said in (((99999, 64), "Width must be a multiple of 8 from 8 to 16384."), ((8192, 8192), "is above")):
        fill(page, dict(zip(("Width", "Height"), size, strict=True)))
        button(page, "Generate").click()
        expect(problem).to_contain_text(said)
        fill(page, {"Width": 61})
        expect(problem).to_be_empty()
    field(page, "Width").blur()
    expect(field(page, "Width")).to_have_value("64")


@pytest.mark.full
def test_restoring_switches_off_what_the_picture_lacks_and_asks_for_what_it_needs(page, models):
    notice, first = page.locator("#notice-text"), made_by(page)
    drop(page, "blue.png", png(BLUE), "source")
    fill(page, {"Strength": 0.5, "Width": 48, "Height": 32})
    second = made_by(page)
    button(page, "1 note").click()
    expect(page.locator("#record-notes")).to_contain_text("from 96x64 to 48x32")
    page.keyboard.press("Escape")
    drop(page, "first.png", png(first, first.info["parameters"]))
    expect(notice).to_have_text("Restored the settings of first.png. Switched off: blue.png.")
    assert np.array_equal(made_by(page), first)

    button(page, "Remove image").click()
    drop(page, "second.png", png(second, second.info["parameters"]))
    expect(notice).to_contain_text("It was made from another image, which it does not hold.")
    button(page, "Generate").click()
    expect(page.locator("#problem")).to_contain_text("Choose the image to start from")
    choose(page, "Choose image", png(BLUE))
    expect(page.locator("#source-state")).to_have_text("a.png")
    assert np.array_equal(made_by(page), second)

    shutil.copytree(models / "Stable-diffusion" / "demo", late := models / "Stable-diffusion" / "late")
    drop(page, "a.txt", b"a fox\nSteps: 3, Sampler: Euler, Seed: 1, Size: 32x32, Model: late")
    expect(notice).to_have_text("Restored the settings of a.txt. Switched off: a.png.")
    shutil.rmtree(late)
    for data, said in ((b"", "notes.txt is empty."), (b"eggs, milk", "Cannot read notes.txt: it is damaged, or not")):
        drop(page, "notes.txt", data)
        expect(page.locator("#problem")).to_contain_text(said)
    drop(page, "photo.png", png(BLUE))
    button(page, "Start from it").click()
    expect(page.locator("#source-state")).to_have_text("photo.png")


@pytest.mark.full
def test_a_double_click_counts_once_and_a_phone_shows_what_goes_on(page, served, paced):
    page.set_viewport_size(PHONE)
    fill(page, {"Images": 2, "Steps": 1, "Seed": 4294967295 * 10**6})
    assert field(page, "Seed").evaluate("(seed) => seed.scrollWidth <= seed.clientWidth")
    made_by(page, count=2)
    pictures = page.locator("#gallery img:visible")
    button(page, "Delete").dblclick()
    expect(pictures).to_have_count(1)
    expect(button(page, "Undo")).to_be_in_viewport(ratio=1)
    button(page, "Undo").click()
    reload(page)
    expect(pictures).to_have_count(2)

    fill(page, {"Steps": 500})
    button(page, "Generate").dblclick(delay=100)
    expect(page.locator("#status")).to_have_text(re.compile(r"Sampling 64x64, [3-9] of 500|\d\d+ of 500"))
    page.mouse.wheel(0, -5000)
    for name in ("#status", "#progress", "#stop"):
        expect(page.locator(name)).to_be_in_viewport(ratio=1)
    (job,) = served[1].jobs.all
    assert not job.stopped
    button(page, "Stop").click()
    expect(page.locator("#notice")).to_be_in_viewport(ratio=1)
    fill(page, {"Prompt": "<lora:absent:1>"})
    button(page, "Generate").click()
    expect(page.locator("#problem")).to_be_in_viewport(ratio=1)


@pytest.mark.full
def test_a_dropped_jpeg_restores_what_from_would(page):
    text = (
        "a fox\nSteps: 3, Sampler: DPM++ 2M, Schedule type: Automatic, Seed: 11, Size: 64x32, Denoising strength: 0.4"
    )
    exif = exif_with(f"{text}, Hires resize: 96x48, Hires upscaler: None, RNG: CPU, Model: absent, Weight type: q8_0")
    Image.new("RGB", (96, 48)).save(buffer := io.BytesIO(), "JPEG", exif=exif)
    drop(page, "a.jpg", buffer.getvalue())
    expect(page.locator("#notice")).to_contain_text("Not restored: Model: absent; Weight type: q8_0.")
    form = page.evaluate("Object.fromEntries(new FormData(document.getElementById('settings')))")
    want = {
        "scheduler": "Karras",
        "hr_scale": "1.5",
        "hr_strength": "0.4",
        "hr_upscaler": "Lanczos",
        "randn_source": "CPU",
    }
    assert {**want, "prompt": "a fox", "enable_hr": "on"}.items() <= form.items()


@pytest.fixture
def marked_up(models):
    (path := models / "Stable-diffusion" / f"{MARKUP}.ckpt").write_bytes(b"torn")
    yield path.name
    path.unlink()


@pytest.mark.skipif(sys.platform == "win32", reason="no file can have such a name")
def test_a_models_name_stays_text(marked_up, page):
    select(page, "Model", marked_up)
    expect(page.locator("#forecast")).to_contain_text(MARKUP)
    page.get_by_role("link", name="Engines").click()
    page.get_by_role("checkbox", name="demo").uncheck()
    page.get_by_role("checkbox", name=marked_up).check()
    button(page, "Build").click()
    expect(page.locator("#build-log")).to_contain_text(MARKUP)
    expect(page.locator("main img[src=x]")).to_have_count(0)


@pytest.mark.full
def test_the_form_follows_the_model(tab, transformers):
    with serving(transformers) as (url, _), visiting(tab, url):
        expect(field(tab, "Width")).to_have_value("256")
        offers = [tab.locator(f"#{name}") for name in ("variant-label", "guidance-label", "references-section")]
        assert [each.is_visible() for each in offers] == [False, False, True]
        fill(tab, {"Width": 40, "Height": 32})
        select(tab, "Model", "flux1.safetensors")
        expect(field(tab, "Embedded guidance")).to_have_value("3.5")
        assert [field(tab, name).input_value() for name in ("Width", "Steps", "Guidance")] == ["48", "28", "1"]
        assert [each.is_visible() for each in offers] == [True, True, False]
        fill(tab, {"Embedded guidance": -1})

        select(tab, "Model", "flux2.safetensors")
        expect(field(tab, "Steps")).to_have_value("4")
        select(tab, "Variant", "base")
        expect(field(tab, "Steps")).to_have_value("50")
        fill(tab, {"Steps": 1})
        reload(tab)
        expect(tab.get_by_role("combobox", name="Variant")).to_have_value("base")
        assert [each.is_visible() for each in offers] == [True, False, True]
        unfold(tab, "References")
        choose(tab, "Add reference", png(BLUE), "blue.png")
        expect(tab.locator("#references-state")).to_have_text("blue.png")
        recorded = made_by(tab).info["parameters"]
        assert all(text in recorded for text in ("Steps: 1,", "Variant: base", "Reference images: 1"))
        from_menu(tab, "Reuse settings")
        expect(tab.locator("#notice-text")).to_contain_text("It does not hold the pictures of its")
        expect(tab.locator("#references-state")).to_have_text("blue.png")


@pytest.mark.full
def test_the_gallery_is_this_browsers_and_a_failed_save_is_told(page, http, served, monkeypatch):
    pictures = page.locator("#gallery img:visible")
    page.evaluate(OLD_GALLERY, to_base64(old := Image.new("RGB", (8, 8), "red")))
    fill(page, {"Prompt": "mine", "Images": 2, "Steps": 1})
    button(page, "Generate").click()
    expect(pictures).to_have_count(2)
    expect(button(page, "Stop")).to_be_hidden()
    button(page, "Delete").click()
    expect(pictures).to_have_count(1)
    page.reload()
    expect(pictures).to_have_count(2)
    assert [each.get_attribute("alt") for each in pictures.all()] == ["mine", "an old fox"]
    assert http.get(pictures.first.get_attribute("src")).status_code == 404
    assert http.get("/impasto/v1/jobs").json()["jobs"] == []

    page.context.clear_cookies()  # as another browser
    page.reload()
    expect(pictures).to_have_attribute("alt", "an old fox")
    assert np.array_equal(downloaded(page), old)
    monkeypatch.setattr("impasto.server.job_store.publish", Mock(side_effect=OSError(28, "No space left on device")))
    button(page, "Generate").click()
    expect(page.locator("#problem")).to_contain_text("could not save this: No space left on device")
