import shutil

import numpy as np
import pytest
from selenium import webdriver

from tests.tputrain.serving.server.conftest import FILES, eventually

MARKUP = "<img src=x onerror=alert(1)><b>&amp;"
NAMES = [MARKUP + "w" * 80, "</li>ü", "square", "triangle"]
DROP = """
const data = new DataTransfer();
data.items.add(new File([new Uint8Array(arguments[0])], arguments[1]));
document.querySelector("label").dispatchEvent(
  new DragEvent("drop", {dataTransfer: data, bubbles: true, cancelable: true}));
"""


@pytest.fixture(scope="module")
def browser():
    driver = shutil.which("chromedriver")
    binary = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if not (driver and binary):
        pytest.skip("the page's tests need Chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "no-proxy-server"):
        options.add_argument(f"--{flag}")
    options.add_argument("--disable-background-networking")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def texts(browser, selector):
    return [each.text for each in browser.find_elements("css selector", selector)]


def verdicts(browser, count):
    eventually(lambda: len(texts(browser, ".verdict")) == count)
    eventually(lambda: "…" not in texts(browser, ".verdict"))
    return texts(browser, ".verdict")


@pytest.mark.parametrize("width", [1280, 360])
def test_photos_are_answered_and_names_stay_text(browser, client, tmp_path, monkeypatch, width):
    monkeypatch.setitem(client.runtime.description, "class_names", NAMES)
    screen = {"width": width, "height": 740, "deviceScaleFactor": 1, "mobile": width < 500}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get(client.url)
    paths = [tmp_path / f"{MARKUP}{'w' * 80}.png", tmp_path / "notes.jpg"]
    for path, content in zip(paths, [FILES[0], b"text"], strict=True):
        path.write_bytes(content)
    browser.find_element("tag name", "input").send_keys("\n".join(map(str, paths)))
    verdicts(browser, 2)
    browser.execute_script(DROP, list(FILES[0]), "dropped.png")

    dropped, chosen, failed = verdicts(browser, 3)
    assert dropped == chosen == NAMES[0] and failed.startswith("not an image")
    assert texts(browser, "h2") == ["dropped.png", *(path.name for path in paths)]
    (expected,) = client.post("/predict?top_k=3", FILES[0]).json()["predictions"]
    cells = [(each["class_name"], f"{each['probability']:.1%}") for each in expected["top_k"]]
    assert texts(browser, "article:first-child span") == [text for row in cells for text in row]
    assert not texts(browser, "b, img[src=x]") and texts(browser, "h1") == ["shapes"]
    shown = "return [...document.images].every((image) => image.naturalWidth > 0)"
    eventually(lambda: browser.execute_script(shown))
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    browser.save_screenshot(tmp_path / "page.png")


@pytest.mark.parametrize(
    "outputs, verdict",
    [
        ({"unknown": [True]}, "None of these"),
        ({"labels": [[True, False, False, True]]}, "circle, triangle"),
        ({"labels": [[False] * 4]}, "No label"),
    ],
)
def test_the_verdict_follows_the_exports_outputs(browser, client, monkeypatch, outputs, verdict):
    run, more = client.runtime.run, {name: np.array(value) for name, value in outputs.items()}
    monkeypatch.setattr(client.runtime, "run", lambda *arguments: run(*arguments) | more)
    browser.get(client.url)
    browser.execute_script(DROP, list(FILES[0]), "a.png")
    assert verdicts(browser, 1) == [verdict]
