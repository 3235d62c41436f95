# ruff: noqa: F811
import io

import numpy as np
import pytest
from PIL import Image

from tests.browser import browser, set_screen, texts  # noqa: F401
from tests.tputrain.serving.server.conftest import FILES, TFLITE, copy_version, eventually, serving

MARKUP = "<img src=x onerror=alert(1)><b>&amp;"
NAMES = [MARKUP + "w" * 80, "</li>ü", "square", "triangle"]
DROP = """
const data = new DataTransfer();
data.items.add(new File([new Uint8Array(arguments[0])], arguments[1]));
document.querySelector("label").dispatchEvent(
  new DragEvent("drop", {dataTransfer: data, bubbles: true, cancelable: true}));
"""


def verdicts(browser, count):
    eventually(lambda: len(texts(browser, ".verdict")) == count)
    eventually(lambda: "…" not in texts(browser, ".verdict"))
    return texts(browser, ".verdict")


@pytest.mark.parametrize("width", [1280, 360])
def test_photos_are_answered_and_names_stay_text(browser, client, tmp_path, monkeypatch, width):
    monkeypatch.setitem(client.runtime.description, "class_names", NAMES)
    set_screen(browser, width)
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
    # Under "None of these", a long bar would contradict the verdict.
    assert bool(texts(browser, "progress")) == ("unknown" not in outputs)


@pytest.mark.parametrize(("flagged", "text"), [(True, "Flagged"), (False, "Not flagged")])
def test_the_flag_is_shown(browser, client, monkeypatch, flagged, text):
    run, more = client.runtime.run, {"flagged": np.array([flagged])}
    monkeypatch.setattr(client.runtime, "run", lambda *arguments: run(*arguments) | more)
    browser.get(client.url)
    browser.execute_script(DROP, list(FILES[0]), "a.png")
    verdicts(browser, 1)
    assert texts(browser, ".flag") == [text]


def drop_from_disk(browser, path):
    data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        event = {"type": kind, "x": 100, "y": 120, "data": data}
        browser.execute_cdp_cmd("Input.dispatchDragEvent", event)


def test_a_dropped_folder_gives_its_photos(browser, client, tmp_path):
    (tmp_path / "photos/more").mkdir(parents=True)
    (tmp_path / "empty").mkdir()
    for name in ("a.png", "more/b.PNG", "notes.txt", "._a.png"):
        (tmp_path / "photos" / name).write_bytes(FILES[0])
    browser.get(client.url)
    drop_from_disk(browser, tmp_path / "empty")
    eventually(lambda: "no photos" in texts(browser, "#notice")[0])
    drop_from_disk(browser, tmp_path / "photos")
    verdicts(browser, 2)
    assert texts(browser, "h2") == ["a.png", "b.PNG"] and not texts(browser, ".failed")


def test_a_tiff_is_shown(browser, client):
    tiff = io.BytesIO()
    Image.new("RGB", (30, 20), (200, 40, 90)).save(tiff, "TIFF")
    browser.get(client.url)
    browser.execute_script(DROP, list(tiff.getvalue()), "scan.tif")
    verdicts(browser, 1)
    eventually(lambda: browser.execute_script("return document.images[0].naturalWidth") == 30)
    screenshot = Image.open(io.BytesIO(browser.find_element("tag name", "img").screenshot_as_png))
    centre = screenshot.getpixel((screenshot.width // 2, screenshot.height // 2))
    np.testing.assert_allclose(centre[:3], (200, 40, 90), atol=3)


def test_each_answer_keeps_its_version_and_the_heading_follows_the_server(browser, tmp_path):
    copy_version(tmp_path / "1", TFLITE)
    with serving(tmp_path) as client:
        browser.get(client.url)
        browser.execute_script(DROP, list(FILES[0]), "a.png")
        verdicts(browser, 1)
        assert texts(browser, "#version") == ["Serving version 1"]
        copy_version(tmp_path / "2", TFLITE)
        eventually(lambda: texts(browser, "#version") == ["Serving version 2"])
        browser.execute_script(DROP, list(FILES[0]), "b.png")
        verdicts(browser, 2)
        assert texts(browser, ".version") == ["Version 2", "Version 1"]
