"""The page in Chromium, as a user works it."""

import base64
import io
import shutil
from contextlib import contextmanager

import pytest
from PIL import Image, PngImagePlugin
from playwright.sync_api import expect, sync_playwright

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
    await Promise.all(["source", "mask", "controls", "references"].map((name) => archive.remember(name, null)));
    localStorage.clear();
}"""
DESKTOP, PHONE = {"width": 1280, "height": 860}, {"width": 390, "height": 720}
PATIENCE = 120_000
expect.set_options(timeout=PATIENCE)


@contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=OFFLINE + LEAN, timeout=PATIENCE)
        page = browser.new_page(has_touch=True)
        page.set_default_timeout(PATIENCE)
        yield page
        browser.close()


@contextmanager
def visiting(tab, url):
    """A first visit. Any script error or breach of the content policy fails it."""
    problems = []
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda m: m.type == "error" and "status of 4" not in m.text and problems.append(m.text),
        "request": lambda r: r.url.startswith((url, "blob:", "data:")) or problems.append(r.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size(DESKTOP)
    tab.goto(url)
    expect(tab.locator("#forecast")).to_contain_text("iB")
    try:
        yield tab
    finally:
        for event, listener in listeners.items():
            tab.remove_listener(event, listener)
        tab.evaluate(FORGET)
        tab.context.clear_cookies()
        tab.goto("about:blank")
    assert not problems


def reload(page):
    page.reload()
    expect(page.locator("#forecast")).not_to_be_empty()


def field(page, label):
    return page.get_by_role("spinbutton" if "rompt" not in label else "textbox", name=label, exact=True)


def fill(page, values):
    for label, value in values.items():
        field(page, label).fill(str(value))


def select(page, label, value):
    page.get_by_role("combobox", name=label, exact=True).select_option(value)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def unfold(page, title):
    section = page.locator(".sections > details").filter(has=page.locator("> summary", has_text=title))
    if section.get_attribute("open") is None:
        section.locator("> summary").click()


def from_menu(page, name):
    button(page, "More for this picture").click()
    button(page, name).click()


def png(picture, parameters=None):
    (info := PngImagePlugin.PngInfo()).add_text(*(("parameters", parameters) if parameters else ("Title", "")))
    picture.save(buffer := io.BytesIO(), "PNG", pnginfo=info)
    return buffer.getvalue()


def choose(page, name, data, file="a.png"):
    """Presses the button of this name, and answers the browser's request for a file."""
    with page.expect_file_chooser() as chooser:
        button(page, name).first.click()
    chooser.value.set_files({"name": file, "mimeType": "image/png", "buffer": data})


def drop(page, name, data, target="settings"):
    script = """([name, text, target]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], name));
        const place = document.querySelector(`[data-target=${target}]`);
        for (const kind of ["dragover", "drop"])
            place.dispatchEvent(new DragEvent(kind, { dataTransfer, bubbles: true, cancelable: true }));
    }"""
    page.evaluate(script, [name, base64.b64encode(data).decode(), target])


def downloaded(page):
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    return Image.open(download.value.path())


def made_by(page, name="Generate", count=1):
    """Presses a button that starts a job, and gives the job's last picture."""
    thumbnails = page.locator("#gallery li")
    before = thumbnails.count()
    button(page, name).click()
    expect(thumbnails.nth(before + count - 1).or_(page.locator("#problem:not(:empty)"))).to_be_attached()
    assert not (problem := page.locator("#problem").text_content()), problem
    expect(button(page, "Stop")).to_be_hidden()
    return downloaded(page)
