"""What predicting and serving give."""

from collections.abc import Iterator

from tputrain.api.results.base import Result


class Answer(Result):
    class_id: int
    class_name: str
    probability: float


class Prediction(Result):
    """An image's answer, or its `error`."""

    file: str
    class_id: int | None = None
    class_name: str | None = None
    probability: float | None = None
    top_k: list[Answer] | None = None
    labels: list[Answer] | None = None  # Multi-label: all above their threshold, or else 0.5.
    unknown: bool | None = None  # Of an export with `unknown_rate`.
    error: str | None = None


class Predictions(Result):
    """It can be indexed and iterated, as its list can."""

    predictions: list[Prediction]

    def __getitem__(self, index: int) -> Prediction:
        return self.predictions[index]

    def __iter__(self) -> Iterator[Prediction]:
        return iter(self.predictions)

    def __len__(self) -> int:
        return len(self.predictions)


class Served(Result):
    requests: int  # Answered before the server was stopped.
