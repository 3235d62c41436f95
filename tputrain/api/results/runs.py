"""What training, scoring and reporting give."""

import dataclasses

from tputrain.api import tables
from tputrain.api.results.base import Result
from tputrain.api.results.serving import Prediction


class ClassScores(Result):
    class_name: str
    num_examples: int
    precision: float | None
    recall: float | None


class Metrics(Result):
    num_examples: int
    acc_top1: float
    acc_top5: float
    loss: float | None  # None if it is not finite.
    balanced_accuracy: float | None  # None if no image has a label.
    ece: float | None  # The expected calibration error.
    mean_ap: float | None  # This and the rest are for multi-label data.
    global_ap: float | None = None
    precision_at_1: float | None = None
    recall_at_1: float | None = None
    precision_at_5: float | None = None
    recall_at_5: float | None = None


class FittedOn(Result):
    """The images on which an export's temperature or thresholds were fitted."""

    split: str
    num_examples: int


class Scores(Metrics):
    step: int
    split: str
    weights: str  # `ema` or `raw`.
    num_seen: int | None  # Images that the model was trained on; None if that is not known.
    without_seen: Metrics | None
    per_class: list[ClassScores]
    chose_model: bool | None = None  # True if these images chose it, so that they flatter it.
    diagnosis: str | None = None
    engine: str | None = None
    device: str | None = None
    export_path: str | None = None  # This and the rest are for an export's scores.
    export_format: str | None = None
    fitted_on: FittedOn | None = None
    num_unknown: int | None = None
    tta: bool | None = None  # True with test-time augmentation, for a checkpoint or an export.


class TrainedRun(Result):
    step: int  # The last.
    model_step: int  # That of the run's model: the best on validation, or else the last.
    already_done: bool  # True if the run had finished, so that this command trained nothing.
    engine: str
    device: str
    eval: Scores | None  # Of the run's model.
    model_dir: str
    export_path: str | None = None
    export_step: int | None = None
    last: Metrics | None = None  # The last step's scores, where that is not the run's model.
    probe: Metrics | None = None  # The scores of the probe that the run began with.


class DemoRun(TrainedRun):
    predictions: list[Prediction]
    test: Scores
    work_dir: str


class ComparedRun(Result):
    """A run's scores in a comparison, or the `error` that kept it from being scored."""

    name: str
    model_dir: str
    scores: Scores | None
    intervals: dict[str, list[float]]  # 95%, low and high, of the scores that have a sound one.
    intervals_without_seen: dict[str, list[float]]
    error: str | None = None


class Page(Result):
    path: str
    num_seen: int | None
    without_seen: Metrics | None
    html: str = dataclasses.field(repr=False)  # Not in the JSON.
    runs: list[ComparedRun] | None = None  # This and the next are for a comparison.
    warnings: list[str] | None = None  # Why the scores do not compare; empty if they do.

    def _repr_html_(self) -> str:
        return tables.framed(self.html)
