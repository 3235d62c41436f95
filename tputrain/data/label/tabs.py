"""What each of the browser's tabs shows, and what its keys and taps do. It speaks the page's JSON.

A tab holds only its place. Every answer is in the corrections file before the tab hears back.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from threadpoolctl import ThreadpoolController

from hparams.errors import UserError
from tputrain.data.convert.split import MIN_ANSWERS_TO_SCORE
from tputrain.data.label.photos import Labels
from tputrain.data.label.session import Card, Change, Session

Json = dict[str, Any]

_MODES = ("label", "grid", "review")
_ANSWERS_BEFORE_SCORING = 30
_RANDOM_EVERY = 3  # From then on, one question in this many is drawn at random.
# The card after the present one is chosen early, so that the browser can load its picture.
_QUEUE_LENGTH = 2


class _Step(NamedTuple):
    mode: str
    card: Card | None
    change: Change
    skipped: list[int]


@dataclasses.dataclass
class _Tab:
    mode: str = "review"
    queue: list[Card] = dataclasses.field(default_factory=list)  # The first is on the screen.
    steps: list[_Step] = dataclasses.field(default_factory=list)
    questions_since_random: int = 0


class Tabs:
    """Tabs are shown different images, so several people can share the work."""

    def __init__(self, session: Session, corrections: str, commands: Sequence[str]) -> None:
        self._session = session
        self._ending = {"corrections": corrections, "commands": list(commands)}
        self._thread_pools = ThreadpoolController()
        self._tabs: dict[str, _Tab] = collections.defaultdict(_Tab)
        self._skipped: dict[str, set[int]] = {mode: set() for mode in _MODES}
        self._image_by_file = {file: image for image, file in enumerate(session.photos.files)}

    def handle(self, message: Json) -> Json:
        """Does what a tab asks, and returns all that it is to show."""
        # BLAS's threads would mostly wait for each other, while the backbone has the cores.
        with self._session.lock, self._thread_pools.limit(limits=1, user_api="blas"):
            tab = self._tabs[_field(message, "tab", str)]
            action = message.get("action")
            reply = {}
            if action == "answer":
                self._answer(tab, message)
            elif action == "undo":
                self._undo(tab)
            elif action == "mode" and message.get("mode") in _MODES:
                tab.mode, tab.queue = message["mode"], []
            elif action == "add_class":
                reply["added"] = self._session.add_class(_field(message, "name", str))
            elif action == "unskip":
                self._skipped = {mode: set() for mode in _MODES}
                tab.mode = "review"
            elif action != "look":
                raise _bad_request(f"There is no action {action!r}.")
            self._fill_queue(tab)
            return self._view(tab) | reply

    def _answer(self, tab: _Tab, message: Json) -> None:
        """The message has `labels` by file, and lists of the files to `exclude` and to `skip`."""
        labels_by_image: dict[int, Labels | None] = {}
        for file, names in _field(message, "labels", dict).items():
            labels_by_image[self._image(file)] = self._labels(names)
        for file in _field(message, "exclude", list):
            labels_by_image[self._image(file)] = None
        skipped = [self._image(file) for file in _field(message, "skip", list)]

        change = self._session.answer(labels_by_image)
        self._skipped[tab.mode].update(skipped)
        # After a restart, the page answers a card that this process has not shown.
        is_current = tab.queue and set(tab.queue[0].images) == {*labels_by_image, *skipped}
        tab.steps.append(_Step(tab.mode, tab.queue.pop(0) if is_current else None, change, skipped))

    def _undo(self, tab: _Tab) -> None:
        if not tab.steps:
            return
        step = tab.steps[-1]
        self._session.undo(step.change)
        tab.steps.pop()
        self._skipped[step.mode].difference_update(step.skipped)
        if step.mode != tab.mode:
            tab.mode, tab.queue = step.mode, []
        if step.card:
            tab.queue.insert(0, step.card)

    def _image(self, file: Any) -> int:
        if not isinstance(file, str) or file not in self._image_by_file:
            raise _bad_request(f"There is no image {file!r}. Reload the page.")
        return self._image_by_file[file]

    def _labels(self, names: Any) -> Labels:
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise _bad_request("Labels are a list of names.")
        if len(names) != 1 and not self._session.multi_label:
            raise _bad_request("An image has one class, unless `label` has --multi_label.")
        # A class that was added before a restart, and had no answer yet, is added again.
        return tuple(sorted({self._session.add_class(name) for name in names}))

    def _fill_queue(self, tab: _Tab) -> None:
        session = self._session
        # A card goes if another tab has answered it.
        tab.queue = [card for card in tab.queue if any(map(session.is_open, card.images))]
        if tab.mode == "review":
            del tab.queue[1:]  # An answer may settle a part of the next finding.
            if not (session.awaits_review or session.review(self._skipped["review"])):
                tab.mode, tab.queue = "label", []
        # A guess in a grid must be that of the latest classifier, so no grid is made early.
        while len(tab.queue) < (1 if tab.mode == "grid" else _QUEUE_LENGTH):
            card = self._next_card(tab, shown_in=self._tabs.values())
            if card is None and not tab.queue:  # The other tabs may have been closed.
                card = self._next_card(tab, shown_in=[])
            if card is None:
                break
            tab.queue.append(card)

    def _next_card(self, tab: _Tab, shown_in: Iterable[_Tab]) -> Card | None:
        session = self._session
        cards = [card for each in shown_in for card in each.queue]
        passed = self._skipped[tab.mode].union(*(card.images for card in cards))
        if tab.mode == "review":
            return next(iter(session.review(passed)), None)
        if tab.mode == "grid":
            return session.grid(passed)

        at_random = session.random_questions(1, passed)
        if not (at_random and self._is_random_due(tab, cards)):
            asked = [card.images[0] for card in cards if card.kind == "question"]
            # The guesses that were unticked in a grid are the model's surest mistakes.
            chosen = [x for x in self._unticked(tab) if x not in passed and session.is_open(x)]
            chosen = chosen or session.questions(1, passed, asked)
            if chosen:
                tab.questions_since_random += 1
                return Card("question", chosen[:1])
            if not session.is_embedded.all():
                return None
        tab.questions_since_random = 0
        return Card("random", at_random) if at_random else None

    def _is_random_due(self, tab: _Tab, queued: Iterable[Card]) -> bool:
        session = self._session
        if session.num_for_training < _ANSWERS_BEFORE_SCORING:
            return False
        # Grids ask no random questions. Those are made up here, until there is a score.
        num_due = (session.num_training_answers - _ANSWERS_BEFORE_SCORING) // (_RANDOM_EVERY - 1)
        num_asked = session.num_random_answers + sum(card.kind == "random" for card in queued)
        if num_asked < min(num_due, MIN_ANSWERS_TO_SCORE):
            return True
        return tab.questions_since_random >= _RANDOM_EVERY - 1

    @staticmethod
    def _unticked(tab: _Tab) -> list[int]:
        grids = [step for step in tab.steps if step.mode == "grid" and step.change.rows]
        return [image for step in grids for image in step.skipped]

    def _view(self, tab: _Tab) -> Json:
        session = self._session
        score = session.score()
        still_to_ask = session.random_questions(MIN_ANSWERS_TO_SCORE, passed=())
        return self._ending | {
            "mode": tab.mode,
            "cards": [self._card_view(card) for card in tab.queue[:_QUEUE_LENGTH]],
            "can_undo": bool(tab.steps),
            "multi_label": session.multi_label,
            "classes": [{"name": name, "count": n} for name, n in session.counts().items()],
            "num_images": len(session.photos),
            "num_embedded": int(session.is_embedded.sum()),
            "num_labelled": session.num_labelled,
            "num_unlabelled": session.num_unlabelled,
            "num_skipped": sum(
                map(session.is_open, self._skipped["label"] | self._skipped["review"])
            ),
            "awaits_review": session.awaits_review,
            "num_to_review": len(session.review(self._skipped["review"])),
            "score": score._asdict(),
            "num_before_scoring": _ANSWERS_BEFORE_SCORING,
            "num_needed_to_score": MIN_ANSWERS_TO_SCORE,
            "can_score": score.num_images + len(still_to_ask) >= MIN_ANSWERS_TO_SCORE,
        }

    def _card_view(self, card: Card) -> Json:
        session, photos = self._session, self._session.photos
        # A random question has no guess, which could sway the answer that it is scored against.
        guess = session.guess(card.images[0]) if card.kind == "question" else card.suggested
        images = [
            {"file": photos.files[x], "digest": photos.digests[x], "labels": session.labels[x]}
            for x in card.images
        ]
        return {"kind": card.kind, "images": images, "guess": guess}


def _field(message: Json, name: str, kind: type) -> Any:
    """Returns an empty value if the message lacks the field."""
    value = message.get(name, kind())
    if not isinstance(value, kind):
        raise _bad_request(f"`{name}` must be of type {kind.__name__}.")
    return value


def _bad_request(message: str) -> UserError:
    return UserError(message, code="bad_request")
