"""The page in Chromium, by keyboard and by touch, and what its server refuses."""

# ruff: noqa: F811
import http.client
import json
from urllib.parse import urlsplit

import pytest
from selenium.webdriver import ActionChains, Keys

from tests.browser import browser, set_screen, texts  # noqa: F401
from tests.tputrain.data.converting import make
from tests.tputrain.data.label.labelling import (
    CLASSES,
    COMMAND,
    FILE,
    labels,
    open_session,
    rows,
    served,
    truth,
    unlabelled,
)
from tests.tputrain.serving.server.conftest import eventually
from tputrain.data.label.session import Card

pytestmark = pytest.mark.usefixtures("here")
MARKUP = "<img src=x onerror=alert(1)><b>&amp;"


class Page:
    def __init__(self, chromium, url, width=1280):
        self.browser = chromium
        set_screen(chromium, width)
        chromium.get(url)
        self._wait_for_picture()

    def _wait_for_picture(self):
        eventually(lambda: self.browser.find_elements("css selector", "#stage img"))

    def _wait(self):
        eventually(lambda: self.browser.execute_script("return document.body.ariaBusy != 'true'"))

    def reload(self):
        self.browser.refresh()
        self._wait_for_picture()

    def press(self, *keys):
        for key in keys:
            ActionChains(self.browser, duration=0).send_keys(key).perform()
            self._wait()

    def tap(self, selector):
        """Touches the element's centre, which must be on the screen and large enough."""
        box = self.browser.find_element("css selector", selector).rect
        width, height = self.browser.execute_script("return [innerWidth, innerHeight]")
        assert box["x"] + box["width"] <= width and box["y"] + box["height"] <= height
        assert min(box["width"], box["height"]) >= 44
        centre = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        self.browser.execute_script("window.tapped = false; onclick = () => { tapped = true }")
        for kind, points in [("touchStart", [centre]), ("touchEnd", [])]:
            event = {"type": kind, "touchPoints": points}
            self.browser.execute_cdp_cmd("Input.dispatchTouchEvent", event)
        eventually(lambda: self.browser.execute_script("return tapped"))
        self._wait()

    @property
    def files(self):
        """Those on the screen, which have all loaded."""
        script = "return [...document.images].map((x) => x.naturalWidth && x.alt)"
        files = self.browser.execute_script(script)
        assert all(files)
        return files

    @property
    def key(self):
        """The key of the picture's class."""
        return str(CLASSES.index(truth(self.files[0])[0]) + 1)

    def text(self, selector):
        return " ".join(texts(self.browser, selector))


def true_labels(files):
    return {file: "|".join(truth(file)) for file in files}


def test_by_keyboard(browser):
    unlabelled(60)
    with served(open_session()) as url:
        page = Page(browser, url)
        page.press(Keys.ENTER)  # There is no guess to accept yet.
        assert not FILE.exists()
        for _ in range(6):
            page.press(page.key)
        [guessed] = page.files
        assert page.text("#accept-text") == f"It is {truth(guessed)[0]}"
        page.press(Keys.ENTER)
        assert labels() == true_labels(rows()) and len(rows()) == 7 and guessed in rows()
        assert page.text("#last") == f"Saved: {truth(guessed)[0]}"
        assert sum(map(int, texts(browser, ".count"))) == 7

        [skipped] = page.files
        page.press("s")
        [excluded] = page.files
        page.press("x")
        assert skipped not in rows() and rows()[excluded]["exclude"] == "true"
        page.reload()
        page.press("u")
        assert page.files == [excluded] and excluded not in rows()

        page.press("/", "wasp", Keys.ENTER)
        eventually(lambda: page.files != [excluded])
        [found] = page.files
        page.press("/", "AS", Keys.ENTER)
        assert labels()[excluded] == labels()[found] == "wasp"
        page.press("u", "u", "g")

        grid = page.files
        page.press("2", Keys.ENTER)
        assert set(grid) - set(labels()) == {grid[1]} and labels() == true_labels(labels())
        page.press("f")
        assert page.text("#commands") == COMMAND


def test_by_touch_with_names_that_look_like_markup(browser):
    make("in", *(f"{CLASSES[i % 3]}-{MARKUP}{'w' * 60}{i}.jpg" for i in range(60)))
    with served(open_session([*CLASSES, MARKUP + "w" * 60])) as url:
        page = Page(browser, url, width=375)
        for _ in range(6):
            page.tap(f"#classes [data-key='{page.key}']")
        page.tap("#accept")
        [excluded] = page.files
        assert page.text("figcaption") == excluded and MARKUP in page.text(".name")
        page.tap("#exclude")
        page.tap("#skip")
        page.tap("#undo")
        assert len(labels()) == 7 and rows()[excluded]["exclude"] == "true"

        page.tap("#mode-grid")
        grid = page.files
        page.tap(".tile:nth-child(3)")
        page.tap("#accept")
        assert set(grid) - set(labels()) == {grid[2]} and labels() == true_labels(labels())
        assert not browser.find_elements("css selector", "img[src=x], .name b")
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 375
        page.tap("#finish")
        assert page.text("#commands") == COMMAND


@pytest.mark.slow
def test_keys_tick_several_classes(browser):
    unlabelled(12)
    with served(open_session(multi_label=True)) as url:
        page = Page(browser, url)
        [first] = page.files
        page.press("1", "2", "3", "2")
        assert not FILE.exists()
        page.press(Keys.ENTER)
        [second] = page.files
        page.press(Keys.ENTER)
        assert labels() == {first: "ant|cow", second: "[]"}


def test_a_review(browser):
    make("in", *(f"{name}/{name}-{i}.jpg" for name in CLASSES for i in range(3)))
    session = open_session()
    image = session.photos.files.index
    cards = [
        Card("suspect", [image("ant/ant-0.jpg")], ("bee",)),
        Card("suspect", [image("ant/ant-1.jpg")], ("cow",)),
        Card("duplicates", [image("bee/bee-0.jpg"), image("cow/cow-0.jpg")]),
        Card("dark", [image("ant/ant-0.jpg")]),  # The first answer settles it.
        Card("blurred", [image("cow/cow-1.jpg")]),
    ]
    session.add_review(cards)
    with served(session) as url:
        page = Page(browser, url)
        assert page.text("#prompt") == "Is this really ant?"
        page.press(Keys.ENTER, "k")
        assert page.files == ["bee/bee-0.jpg", "cow/cow-0.jpg"]
        page.press("2", Keys.ENTER, "x")
        assert page.text("#commands") == COMMAND
    assert {file: row["label"] or row["exclude"] for file, row in rows().items()} == {
        "ant/ant-0.jpg": "bee",
        "ant/ant-1.jpg": "ant",
        "bee/bee-0.jpg": "bee",
        "cow/cow-0.jpg": "true",
        "cow/cow-1.jpg": "true",
    }


@pytest.mark.slow
def test_a_tab_says_that_an_answer_was_not_saved_and_goes_on_after_a_restart(browser):
    unlabelled(12)
    with served(open_session()) as url:
        page = Page(browser, url)
        page.press(page.key)
    [file] = page.files
    page.press(page.key)
    assert page.text("#error").startswith("Not saved") and page.files == [file]
    with served(open_session(), urlsplit(url).port):
        page.press(page.key)
        assert not page.text("#error")
    assert len(labels()) == 2 and file in labels()


def test_the_server_answers_only_its_page_and_shows_only_its_images():
    unlabelled(3)
    make("in", "excluded.jpg")
    hidden = open_session().photos
    FILE.write_text("file,label,exclude\nexcluded.jpg,,true")
    session = open_session()
    answer = {"tab": "a", "action": "answer", "labels": {"ant-0.jpg": ["ant"]}}

    def status(path="/api", message=answer, **headers):
        connection = http.client.HTTPConnection(urlsplit(url).netloc)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        if path == "/api":
            headers = {"Content-Type": "application/json"} | headers
            connection.request("POST", path, json.dumps(message), headers)
        else:
            connection.request("GET", path, headers=headers)
        with connection.getresponse() as response:
            return response.status

    with served(session) as url:
        picture = f"/large/{session.photos.digests[0]}"
        for path in ("/api", picture):
            assert status(path, Host=f"example.com:{urlsplit(url).port}") == 403
            assert status(path, Origin="http://example.com") == 403
            assert status(path, Origin="null") == 403
            assert status(path, Sec_Fetch_Site="same-site") == 403
        assert status(Content_Type="text/plain") == 415
        excluded = hidden.digests[hidden.files.index("excluded.jpg")]
        for path in ("/ant-0.jpg", f"/large/../{FILE.name}", "/server.py", f"/large/{excluded}"):
            assert status(path) == 404
        for wrong in ({"../a.jpg": ["ant"]}, {"ant-0.jpg": "ant"}, {"ant-0.jpg": CLASSES}, []):
            assert status(message=answer | {"labels": wrong}) == 400
        assert status(message=[]) == 400 and not labels()

        assert status(picture) == status(Origin=url) == 200
        assert labels() == {"ant-0.jpg": "ant"}
