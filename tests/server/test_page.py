"""The page in Chromium. Any script error or breach of the content policy fails a test."""

import base64
import io
import re
import shutil
import sys
import time
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from playwright.sync_api import expect, sync_playwright
from support.serving import serving, to_base64, until

from impasto.pipeline.png_text.embedded import exif_with
from impasto.pipeline.sampling_pass import SamplingPass

MARKUP = "<img src=x onerror=alert(1)><b>bold"
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--disable-gpu",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Chromium's own toolbar is a page too, and costs as much to load as ours.
LEAN = [
    "--disable-features=InitialWebUI,PreloadTopChromeWebUI,WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIReloadButton,"
    "SpareRendererForSitePerProcess",
    "--disable-software-rasterizer",
    "--in-process-gpu",
]
FORGET = """async () => {
    const archive = await import("/web/archive.js");
    await Promise.all((await archive.all()).map(archive.forget));
    await Promise.all(["source", "mask", "references"].map((name) => archive.remember(name, null)));
    localStorage.clear();
}"""
# A picture as version 1 of the gallery, which was kept in the browser, stored it.
OLD_GALLERY = """(text) => new Promise((resolve) => {
    const blob = new Blob([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], { type: "image/png" });
    indexedDB.open("impasto", 1).onsuccess = ({ target }) => {
        const store = target.result.transaction("pictures", "readwrite").objectStore("pictures");
        store.put({ blob, seed: "5", prompt: "an old fox", caption: "Seed 5", id: 1767000000000 }).onsuccess = resolve;
    };
})"""
PATIENCE = 120_000
expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def tab():
    """One for all tests, since a new one costs more than most of them."""
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=OFFLINE + LEAN, timeout=PATIENCE)
        page = browser.new_page()
        page.set_default_timeout(PATIENCE)
        yield page
        browser.close()


@pytest.fixture
def page(tab, url):
    problems = []
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda m: m.type == "error" and "status of 4" not in m.text and problems.append(m.text),
        "request": lambda r: r.url.startswith((url, "blob:", "data:")) or problems.append(r.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1280, "height": 860})
    tab.goto(url)
    expect(tab.locator("#passes")).to_contain_text("256 × 256")  # noqa: RUF001
    fill(tab, {"Width": 64, "Height": 64, "Steps": 2})
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.evaluate(FORGET)
    tab.context.clear_cookies()
    assert not problems


def field(page, label):
    return page.get_by_role("spinbutton" if "rompt" not in label else "textbox", name=label, exact=True)


def fill(page, values):
    for label, value in values.items():
        field(page, label).fill(str(value))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def downloaded(page):
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    return Image.open(download.value.path())


def drop(page, name, data):
    script = """([name, text]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], name));
        document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
    }"""
    page.evaluate(script, [name, base64.b64encode(data).decode()])


def test_generating_by_keyboard_then_stopping(page, pipe, served, monkeypatch):
    field(page, "Prompt").focus()
    page.keyboard.insert_text(MARKUP)
    fill(page, {"Seed": (seed := 2**53 + 1)})
    page.keyboard.press("Control+Enter")
    expect(page.locator("#status")).to_contain_text(f"Seed {seed}")
    expect(page.locator("#picture")).to_have_attribute("alt", MARKUP)
    assert np.array_equal(downloaded(page), pipe.generate(MARKUP, width=64, height=64, steps=2, seed=seed).images[0])

    run = SamplingPass.run  # paced, or it would take a whole core for as long as the browser takes to look
    monkeypatch.setattr(SamplingPass, "run", lambda *arguments: (time.sleep(0.1) or x for x in run(*arguments)))
    fill(page, {"Steps": 500})
    button(page, "Generate").press("Enter")
    expect(page.locator("#picture")).to_have_attribute("alt", "Preview")
    expect(page.locator("#status")).to_have_text(re.compile(r"Sampling 64x64, \d+ of 500"))
    (job,) = served[1].jobs.all
    page.reload()
    expect(page.locator("#picture")).to_have_attribute("alt", "Preview")
    assert served[1].jobs.all == [job]
    button(page, "Stop").press("Enter")
    expect(page.locator("#status")).to_have_text("Stopped.")
    expect(button(page, "Generate")).to_be_focused()
    until(lambda: job.stopped)

    page.reload()
    expect(page.locator("#gallery img")).to_have_attribute("alt", MARKUP)
    expect(field(page, "Prompt")).to_have_value(MARKUP)
    fill(page, {"Steps": 501})
    expect(page.locator("#passes")).to_contain_text("this server takes 500")


def test_building_two_profiles_changes_the_choice(page):
    fill(page, {"Width": 32, "Height": 32})
    page.get_by_text("Hires fix").click()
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

    page.set_viewport_size({"width": 360, "height": 740})
    for view in ("Engines", "Generate"):
        page.get_by_role("link", name=view).click()
        expect(page.locator(f"#{view.lower()}-view")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_dropped_png_restores_its_settings_and_a_painted_mask_limits_the_change(page, tmp_path):
    settings = "Steps: 3, Sampler: DPM++ 2M Karras, CFG scale: 4.5, Seed: 11, Size: 96x64, Model: other, Tiling: 1"
    settings += ", ENSD: 31337, Prediction: v, Noise Schedule: Zero Terminal SNR"
    info = PngImagePlugin.PngInfo()
    info.add_text("parameters", f"{MARKUP}\nNegative prompt: grey\n{settings}")
    Image.new("RGB", (96, 64), "blue").save(path := tmp_path / "old.png", pnginfo=info)
    drop(page, f"{MARKUP}.png", path.read_bytes())
    expect(page.locator("#status")).to_have_text(f"Restored the settings of {MARKUP}.png. Not restored: Tiling: 1.")

    page.locator("#source-file").set_input_files({"name": MARKUP, "mimeType": "image/png", "buffer": path.read_bytes()})
    expect(page.locator("#source-state")).to_have_text(MARKUP)
    box = page.locator("#mask").bounding_box()
    page.locator("#mask").click(position={"x": box["width"] / 4, "y": box["height"] / 2})
    until(lambda: page.evaluate("async () => (await import('/web/archive.js')).recall('mask')"))
    page.reload()
    expect(page.locator("#passes")).to_contain_text("96 × 64")  # noqa: RUF001
    button(page, "Generate").click()
    picture = downloaded(page)
    expect(page.locator("[name=noise_seed_delta]")).to_have_value("31337")
    expected = "Steps: 3, Sampler: DPM++ 2M, Schedule type: Karras, Noise Schedule: Zero Terminal SNR, CFG scale: 4.5"
    expected += ", Seed: 11, Size: 96x64, Model: other, Prediction: v"
    assert picture.info["parameters"].startswith(f"{MARKUP}\nNegative prompt: grey\n{expected}")
    changed = np.any(np.asarray(picture) != (0, 0, 255), axis=-1)
    assert changed[32, 24] and not changed[:, 48:].any()


def test_a_chosen_mask_is_read_as_everywhere_and_the_picture_keeps_its_size(page, tmp_path):
    original = Image.new("RGB", (203, 130), "blue")
    original.save(tmp_path / "scan.tif")  # which no browser reads
    page.locator("#source-file").set_input_files(tmp_path / "scan.tif")
    expect(page.locator("#source-state")).to_have_text("scan.tif")
    Image.new("RGB", original.size).save(tmp_path / "empty.png")
    page.locator("#mask-file").set_input_files(tmp_path / "empty.png")
    expect(page.locator("#problem")).to_contain_text("marks nothing")

    for ground, stroke in (("black", "red"), ("black", (255, 255, 255, 100))):
        (mask := Image.new("RGBA", original.size, ground)).paste(stroke, (20, 40, 60, 80))
        mask.save(path := tmp_path / f"{len(stroke)}.png")
        button(page, "Clear mask").click()
        page.locator("#mask-file").set_input_files(path)
        until(
            lambda: (
                page.evaluate("document.getElementById('mask').getContext('2d').getImageData(30, 50, 1, 1).data[3]")
                == 255
            )
        )
    button(page, "Generate").click()
    changed = np.any(np.asarray(downloaded(page)) != np.asarray(original), axis=-1)
    assert changed[40:80, 20:60].mean() > 0.9 and not changed[:, 80:].any()


def test_a_dropped_jpeg_restores_what_from_would(page):
    text = (
        "a fox\nSteps: 3, Sampler: DPM++ 2M, Schedule type: Automatic, Seed: 11, Size: 64x32, Denoising strength: 0.4"
    )
    exif = exif_with(f"{text}, Hires resize: 96x48, Hires upscaler: None, RNG: CPU, Model: absent, Weight type: q8_0")
    Image.new("RGB", (96, 48)).save(buffer := io.BytesIO(), "JPEG", exif=exif)
    drop(page, "a.jpg", buffer.getvalue())
    expect(page.locator("#status")).to_contain_text("Not restored: Model: absent; Weight type: q8_0.")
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
    page.get_by_role("combobox", name="Model").select_option(marked_up)
    expect(page.locator("#passes")).to_contain_text(MARKUP)
    page.get_by_role("link", name="Engines").click()
    page.get_by_role("checkbox", name="demo").uncheck()
    page.get_by_role("checkbox", name=marked_up).check()
    button(page, "Build").click()
    expect(page.locator("#build-log")).to_contain_text(MARKUP)
    expect(page.locator("main img[src=x]")).to_have_count(0)


def test_the_form_follows_the_model(tab, transformers, tmp_path):
    with serving(transformers) as (url, _):
        tab.goto(url)
        expect(field(tab, "Width")).to_have_value("256")
        offers = [tab.locator(f"#{name}") for name in ("variant-label", "guidance-label", "references-section")]
        assert not any(each.is_visible() for each in offers)
        fill(tab, {"Width": 40, "Height": 32})
        tab.get_by_role("combobox", name="Model").select_option("flux1.safetensors")
        expect(field(tab, "Embedded guidance")).to_have_value("3.5")
        assert [field(tab, name).input_value() for name in ("Width", "Steps", "Guidance")] == ["48", "28", "1"]
        assert [each.is_visible() for each in offers] == [True, True, False]

        tab.get_by_role("combobox", name="Model").select_option("flux2.safetensors")
        expect(field(tab, "Steps")).to_have_value("4")
        tab.get_by_role("combobox", name="Variant").select_option("base")
        expect(field(tab, "Steps")).to_have_value("50")
        fill(tab, {"Steps": 1})
        tab.reload()
        expect(tab.get_by_role("combobox", name="Variant")).to_have_value("base")
        assert [each.is_visible() for each in offers] == [True, False, True]
        Image.new("RGB", (64, 64), "blue").save(tmp_path / "blue.png")
        tab.locator("#reference-file").set_input_files(tmp_path / "blue.png")
        expect(tab.locator("#references-state")).to_have_text("1")
        button(tab, "Generate").click()
        recorded = downloaded(tab).info["parameters"]
        assert all(text in recorded for text in ("Steps: 1,", "Variant: base", "Reference images: 1"))
        tab.evaluate(FORGET)
        tab.goto("about:blank")


def test_the_gallery_is_this_browsers_and_a_failed_save_is_told(page, http, served, monkeypatch):
    pictures = page.locator("#gallery img")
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
