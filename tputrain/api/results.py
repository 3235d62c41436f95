"""What each use case gives. The attributes are the keys of `--json`, but `class` is `class_id`."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, get_args, get_origin

from tputrain.api import tables
from tputrain.api.fields import Frozen, kind

R = TypeVar("R", bound="Result")
_KEYS = {"class_id": "class"}


class Result(Frozen):
    def to_json(self) -> dict[str, Any]:
        """As `--json` has it. An attribute whose default is None is left out while it is None."""
        fields = self.fields()
        kept = {
            k: v
            for k, v in vars(self).items()
            if fields[k].repr and not v is None is fields[k].default
        }
        return {_KEYS.get(name, name): _plain(value) for name, value in kept.items()}

    @classmethod
    def from_json(cls: type[R], values: Mapping[str, Any]) -> R:
        """What is missing, as in the records of an earlier release, is None."""
        fields = cls.fields().items()
        return cls(**{k: _typed(values.get(_KEYS.get(k, k)), field.type) for k, field in fields})

    def _repr_html_(self) -> str:
        return tables.as_html(self.to_json())


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.to_json() if isinstance(value, Result) else value


def _typed(value: Any, hint: Any) -> Any:
    hint = kind(hint)
    if get_origin(hint) is list and value:
        return [_typed(item, get_args(hint)[0]) for item in value]
    if get_origin(hint) is dict and value:
        return {key: _typed(item, get_args(hint)[1]) for key, item in value.items()}
    return hint.from_json(value) if value and hasattr(hint, "from_json") else value


class Conversion(Result):
    data_dir: str
    classes: list[str]
    splits: dict[str, int]  # Images in each.
    shards: dict[str, int]
    skipped: list[dict[str, str]]  # Each has `path` and `reason`.
    duplicates: list[dict[str, list[str]]]  # Identical files: their `paths`, and `across` what.
    already_done: bool
    pixel_range: list[float] | None  # Black and white, if any image was scaled.


class Problem(Result):
    severity: str  # An `error` would end a run; a `warning` would skew it.
    kind: str
    message: str
    fix: str


class SplitDetails(Result):
    count: int | None  # Readable records. None where a sample cannot tell.
    shards: int
    class_counts: list[int] | None
    images_decoded: int
    widths: list[int] | None  # The least, the median and the greatest.
    heights: list[int] | None


class Inspection(Result):
    ok: bool
    classes: list[str]
    splits: dict[str, int | None]
    details: dict[str, SplitDetails]
    problems: list[Problem]
    preview: str | None = None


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
    balanced_accuracy: float
    mean_ap: float | None  # This and the rest are for multi-label data.
    global_ap: float | None = None
    precision_at_1: float | None = None
    recall_at_1: float | None = None
    precision_at_5: float | None = None
    recall_at_5: float | None = None


class Scores(Metrics):
    step: int
    split: str
    weights: str  # `ema` or `raw`.
    num_seen: int | None  # Images that the model was trained on; None if that is not known.
    without_seen: Metrics | None
    per_class: list[ClassScores]
    diagnosis: str | None = None
    engine: str | None = None
    device: str | None = None


class TrainedRun(Result):
    step: int
    engine: str
    device: str
    eval: Scores | None
    model_dir: str
    export_path: str | None = None


class Exported(Result):
    export_path: str
    export_format: str
    step: int | None = None
    weights: str | None = None
    init_from: str | None = None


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


class CheckOutcome(Result):
    name: str
    status: str  # passed, warning, failed or skipped.
    detail: str
    fix: str


class Checks(Result):
    ok: bool
    checks: list[CheckOutcome]
    hbm_limit_bytes: int
    hbm_bytes: int | None
    eval_hbm_bytes: int | None
    flops: float | None
    suggested_grad_accum_steps: int | None
    largest_batch_size: int | None


class Compiler(Result):
    compiler_python: str


class InputCost(Result):
    images_per_second: float
    cpu_ms_per_image: float
    bytes_per_image: float
    image_size: int
    target_rate: int
    host_cores_needed: int


class JobStatus(Result):
    name: str
    model_dir: str
    tpu_type: str
    zone: str
    project: str
    state: str
    reason: str | None
    restarts: int
    tpus: list[str]
    step: int | None
    eval: Scores | None
    exit_code: int | None  # The job's own, once it has ended.


class JobLog(Result):
    name: str
    log: str


class JobPlan(Result):
    name: str
    folder: str  # Where tputrain itself is staged.
    uploads: list[dict[str, str]]  # Each has `source` and `url`.
    commands: dict[str, list[str] | None]  # `start`, `train` and `delete`.
    startup_script: str
