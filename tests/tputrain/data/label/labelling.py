"""A folder to label, with embeddings that need no backbone. A file's name starts with its class."""

import contextlib
import csv
import socket
import threading
from pathlib import Path

import numpy as np

from tests.tputrain.data.converting import make
from tputrain.api.requests import Convert
from tputrain.data.label import photos, server
from tputrain.data.label.answers import AnswersFile
from tputrain.data.label.session import Session
from tputrain.data.label.tabs import Tabs

CLASSES = ["ant", "bee", "cow"]
FILE = Path("in/tputrain-corrections.csv")
COMMAND = "tputrain train --data_dir=in"


def unlabelled(count):
    make("in", *(f"{CLASSES[number % 3]}-{number}.jpg" for number in range(count)))


def truth(file):
    return Path(file).name.split("-")[0].split("+")


def open_session(classes=CLASSES, multi_label=False, noise=0.1, embeds=True):
    found = photos.read(Convert(input=str(Path("in").absolute())), classes)
    session = Session(found, AnswersFile(str(FILE.absolute()), found, None), multi_label)
    if embeds:
        embed(session, np.arange(len(found)), noise)
    return session


def embed(session, images, noise=0.1):
    """Each class has an axis of its own."""
    values = np.random.default_rng(0).normal(0, noise, (len(images), 16)).astype(np.float32)
    for row, image in enumerate(images):
        values[row, :3] += np.isin(CLASSES, truth(session.photos.files[image]))
    session.add_embeddings(images, values)


def rows():
    with FILE.open(encoding="utf-8-sig", newline="") as file:
        listed = list(csv.DictReader(file))
    by_file = {row["file"]: row for row in listed}
    assert len(by_file) == len(listed)
    return by_file


def labels():
    return {file: row["label"] for file, row in rows().items() if row["label"]}


@contextlib.contextmanager
def served(session, port=0):
    listener = socket.create_server((server.ADDRESS, port))
    tabs = Tabs(session, str(FILE), [COMMAND])
    with server.serving(listener, session.photos, tabs, threading.Event()) as url:
        yield url


class Tab:
    """Sends what the page would."""

    def __init__(self, handle, name="first"):
        self._handle = handle
        self._name = name
        self.send("look")

    def send(self, action, **message):
        self.view = self._handle({"tab": self._name, "action": action, **message})

    @property
    def card(self):
        return self.view["cards"][0]

    @property
    def file(self):
        return self.card["images"][0]["file"]

    def answer(self, count=1):
        """Answers truthfully, and returns the cards."""
        cards = []
        for _ in range(count):
            cards.append(self.card)
            self.send("answer", labels={self.file: truth(self.file)})
        return cards


def tab_of(session):
    return Tab(Tabs(session, str(FILE), [COMMAND]).handle)
