"""Declares each command's result. Attributes are `--json` keys, but `class` is `class_id`."""

import dataclasses
import shlex
from collections.abc import Iterator
from typing import Any

from tputrain.api import tables
from tputrain.api.base import Notice as Notice
from tputrain.api.base import Result as Result

# The results of convert.


class Conversion(Result):
    data_dir: str
    classes: list[str]
    splits: dict[str, int]  # The number of images in each split.
    shards: dict[str, int]
    skipped: list[dict[str, str]]  # The `path` and `reason` of each skipped file.
    duplicates: list[dict[str, list[str]]]  # Identical files: `paths`, and what they span.
    already_done: bool
    pixel_range: list[float] | None  # The values mapped to black and white, if any were scaled.
    added: dict[str, int] | None = None  # With --extend: the new images in each split.
    added_classes: list[str] | None = None
    relabelled: int | None = None  # Images that the folder had with other labels.
    removed: int | None = None  # Images that the folder had, and that are now left out.
    split_drawn: bool | None = None
    # The images that a random split kept together as near-duplicates. None if none were looked for.
    num_near_duplicates: int | None = None
    dry_run: bool | None = None  # If True, the sizes of random splits are estimates.
    taken: list[str] | None = None  # In a dry run: the sources of labels, splits and groups.
    samples: list[dict[str, Any]] | None = None  # `file`, `labels`, `split`, `group` and `weight`.


# The results of predict and serve.


class Answer(Result):
    class_id: int
    class_name: str
    probability: float


class Prediction(Result):
    """Holds the predicted classes of one image, or an `error` if the image is unreadable."""

    file: str
    class_id: int | None = None
    class_name: str | None = None
    probability: float | None = None
    top_k: list[Answer] | None = None
    labels: list[Answer] | None = None  # Multi-label: classes above their threshold (default 0.5).
    unknown: bool | None = None  # Set only by an export made with `unknown_rate`.
    flagged: bool | None = None  # Set only by an export made with `flag_classes`.
    error: str | None = None


class Predictions(Result):
    """Holds one prediction per image, and can be indexed and iterated like a list."""

    predictions: list[Prediction]

    def __getitem__(self, index: int) -> Prediction:
        return self.predictions[index]

    def __iter__(self) -> Iterator[Prediction]:
        return iter(self.predictions)

    def __len__(self) -> int:
        return len(self.predictions)


class Served(Result):
    requests: int  # The number of requests answered before the server stopped.


# The results of train, eval, report and demo.


class ClassScores(Result):
    class_name: str
    num_examples: int
    precision: float | None
    recall: float | None
    recall_interval: list[float] | None  # The 95% confidence interval.


class Metrics(Result):
    num_examples: int
    acc_top1: float
    acc_top5: float
    acc_majority: float | None = None  # The top-1 of always answering the commonest class.
    # The 95% confidence intervals of top-1 and top-5. Empty if some images were trained on.
    intervals: dict[str, list[float]] | None = None
    loss: float | None  # None if it is not finite.
    balanced_accuracy: float | None  # None if no image has a label.
    roc_auc: float | None  # One class against the rest, averaged over the classes.
    ece: float | None  # The expected calibration error.
    mean_ap: float | None  # This and the rest are for multi-label data.
    global_ap: float | None = None
    precision_at_1: float | None = None
    recall_at_1: float | None = None
    precision_at_5: float | None = None
    recall_at_5: float | None = None


class FlagScores(Result):
    """Counts the images that an export's `flagged` is true for."""

    classes: list[str]
    num_positives: int  # The images of those classes.
    num_caught: int
    recall: float | None
    num_negatives: int  # The other images.
    num_false_alarms: int
    false_alarm_rate: float | None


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
    chose_model: bool | None = None  # True if the best checkpoint was selected on these images.
    probe: bool | None = None  # True if the checkpoint is a probe.
    diagnosis: str | None = None
    engine: str | None = None
    device: str | None = None
    export_path: str | None = None  # This and the rest are for an export's scores.
    export_format: str | None = None
    fitted_on: FittedOn | None = None
    num_unknown: int | None = None
    flagged: FlagScores | None = None
    tta: bool | None = None  # True with test-time augmentation, for a checkpoint or an export.


class MeasuredModel(Result):
    model_name: str
    num_bytes: int  # The size of its weights in float32.
    latency_ms: float | None  # For one image, in TFLite on this CPU. None if that cannot run it.
    eval: Scores | None


class Distilled(Result):
    """A student beside its teacher. Both are scored on the student's evaluation split."""

    teacher: MeasuredModel
    student: MeasuredModel
    num_unlabelled: int  # The unlabelled images that were trained on.
    num_held_out: int  # Those left out, as evaluation images or their near-duplicates.


class TrainedRun(Result):
    step: int  # The last step that was trained.
    model_step: int  # The step of the best checkpoint, or of the last if none was evaluated.
    already_done: bool  # True if the run had finished, so that this command trained nothing.
    probe_only: bool  # True if the run is a probe, with no fine-tuning after it.
    pooling: str  # The run's `model.pooling`. It is `attention` if the probe chose that head.
    engine: str
    device: str
    eval: Scores | None  # The scores of the checkpoint of `model_step`.
    model_dir: str
    export_path: str | None = None
    export_step: int | None = None
    last: Metrics | None = None  # The last step's scores, where that is not the run's model.
    probe: Metrics | None = None  # The scores of the probe that the run began with.
    distillation: Distilled | None = None  # With a teacher.


class DemoRun(TrainedRun):
    predictions: list[Prediction]
    test: Scores
    work_dir: str


class ComparedRun(Result):
    """A run's scores in a comparison, or the `error` that kept it from being scored."""

    name: str
    model_dir: str
    scores: Scores | None
    intervals: dict[str, list[float]]  # 95% confidence intervals, where they can be computed.
    intervals_without_seen: dict[str, list[float]]
    sample_f1: float | None = None  # Only where two models are compared on multi-label data.
    error: str | None = None


class ClassChange(Result):
    """A class's recall in two models. It is None without images, or in a model that lacks it."""

    class_name: str
    num_examples: int
    old_recall: float | None
    new_recall: float | None
    difference: float | None
    interval: list[float] | None  # The paired 95% confidence interval of `difference`.


class LeftOut(Result):
    """Counts the images that two models were not compared on."""

    trained_on: int  # By either model.
    in_trained_group: int  # Another image of their group was trained on.
    of_other_class: int  # Only one of the models has their class.


class Page(Result):
    path: str
    num_seen: int | None
    without_seen: Metrics | None
    html: str = dataclasses.field(repr=False)  # Not in the JSON.
    runs: list[ComparedRun] | None = None  # Set only when several runs are compared.
    verdict: str | None = None  # This and the rest are for a comparison of two models.
    metric: str | None = None  # acc_top1, or sample_f1 for multi-label data.
    num_examples: int | None = None
    num_groups: int | None = None  # Counted by their hashes, so thousands may be a few short.
    difference: float | None = None  # The new model's score minus the old one's.
    interval: list[float] | None = None  # The paired 95% confidence interval of `difference`.
    margin: float | None = None
    not_worse: bool | None = None  # Whether `interval` rules out a loss of more than `margin`.
    num_fixed: int | None = None
    num_broken: int | None = None
    classes: list[ClassChange] | None = None  # From the largest loss to the largest gain.
    added_classes: list[str] | None = None
    removed_classes: list[str] | None = None
    left_out: LeftOut | None = None
    num_relabelled: int | None = None  # Compared images that a run's own data labels differently.

    def _repr_html_(self) -> str:
        return tables.wrap_in_iframe(self.html)


# The results of search.


class CandidateSettings(Result):
    method: str  # probe, fine-tuning, distillation or from-scratch.
    model_name: str
    init_from: str | None
    image_size: int | str  # 224, or "96x576".
    head: str | None  # pooled or attention. None if it has not been chosen.
    whole_image: bool | None  # False if it crops the images. None if that has not been chosen.
    epochs: int | None
    teacher: str | None  # The name of another candidate.


class SearchCandidate(Result):
    """A model that `search` tried or passed over. Its scores are None unless it was trained."""

    name: str
    status: str  # finished, over_limit, unlikely_to_win, no_time or failed.
    settings: CandidateSettings
    score: float | None  # On held-out training images, which chose the winner.
    interval: list[float] | None  # The 95% confidence interval of `score`.
    num_examples: int | None
    difference: float | None  # Its score minus the winner's, on the images that both have.
    standard_error: float | None  # Of `difference`.
    seconds: float
    size_mb: float
    latency_ms: float | None


class SearchedRun(Result):
    model_dir: str
    winner: str  # The name of one of the candidates.
    metric: str  # Of the candidates' scores: acc_top1, balanced_accuracy or sample_f1.
    candidates: list[SearchCandidate]
    eval: Scores | None  # The winner's scores, on images that took no part in choosing it.
    trained_on_all: bool  # False if the winner has seen only four fifths of the training images.
    is_complete: bool  # False if a longer time limit would try more.
    seconds: float
    export_path: str | None = None
    suggested_command: str | None = None  # With pretrained backbones, if none were given.


# The results of export.


class Fitted(FittedOn):
    """Holds the values fitted for an export. The scores are measured on held-out images."""

    temperature: float | None = None
    ece_before: float | None = None
    ece_cross_validated: float | None = None
    thresholds: list[float] | None = None
    macro_f1_before: float | None = None
    macro_f1_cross_validated: float | None = None
    unknown_rate: float | None = None
    max_distance: float | None = None
    unknown_rate_cross_validated: float | None = None


class Flagging(Result):
    """Holds the threshold of an export's `flagged`, and what to expect of it on new images."""

    classes: list[str]
    target_recall: float
    threshold: float  # For the sum of those classes' probabilities.
    recall: float  # The share of positives, the images of those classes, that is flagged.
    recall_interval: list[float]  # 95%, for the result of a test on as many new images.
    false_alarm_rate: float  # The share of negatives, the other images, that is flagged.
    false_alarm_interval: list[float]
    num_positives: int
    num_negatives: int
    num_out_of_fold: int  # How many of all those are a probe's training images.


class Variant(Result):
    """A model's file before quantising, or after."""

    num_bytes: int
    latency_ms: float  # For one image that is already decoded and resized.
    acc_top1: float | None = None
    global_ap: float | None = None
    mean_ap: float | None = None


class Quantization(Result):
    type: str
    float32: Variant
    quantized: Variant
    split: str | None = None
    num_examples: int | None = None
    agreement: float | None = None  # The share of images that get the same class from both.
    cosine_similarity: float | None = None  # The mean, between the two models' embeddings.


class Exported(Result):
    export_path: str
    export_format: str
    step: int | None = None
    weights: str | None = None
    init_from: str | None = None
    embedding_size: int | None = None  # Set only for a backbone, which returns no classes.
    fitted: Fitted | None = None
    flagging: Flagging | None = None
    quantization: Quantization | None = None
    tta: bool | None = None  # True with test-time augmentation.


# The results of inspect, audit and benchmark.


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
    widths: list[int] | None  # The minimum, median and maximum, in pixels.
    heights: list[int] | None


class Inspection(Result):
    ok: bool
    classes: list[str]
    splits: dict[str, int | None]
    details: dict[str, SplitDetails]
    problems: list[Problem]
    num_skipped: int | None  # Images that `convert` left out. None without images.parquet.
    preview: str | None = None
    preview_dir: str | None = None


class _Labelled(Result):
    file: str  # As in the record's image/filename, else SHARD:INDEX.
    split: str
    label: str  # A class's name. Several are joined by |.


class AuditedImage(_Labelled):
    measure: float | None = None  # The flaw's value: contrast, brightness, sharpness or distance.


class SuspectLabel(_Labelled):
    suggested: str
    confidence: float  # The probe's probability that the label is wrong.
    believed_wrong: bool


class NearDuplicates(Result):
    images: list[AuditedImage]
    num_leaked: int | None


class NextStep(Result):
    description: str
    command: str


class Labelling(Result):
    files: list[str] | None = None  # With --next: those to label, relative to the folder.
    corrections: str  # The file of answers.
    classes: dict[str, int]  # Each one's labelled images.
    num_decided: int  # The images that were labelled, confirmed or excluded on the page.
    num_labelled: int
    num_unlabelled: int
    num_scored: int  # The answers to random questions.
    accuracy: float | None  # On those. None if they are too few.
    accuracy_interval: list[float] | None
    next_steps: list[NextStep]


class Audited(Result):
    splits: dict[str, int]
    init_from: str | None  # Without it, there are no suspect labels and no outliers.
    num_eval_images: int  # The number of images outside the training split.
    num_leaked: int | None  # Those with a near-duplicate in training; None without that split.
    num_decided: int  # Labels that a person decided or confirmed. They are never suspects.
    num_to_exclude: int  # Images that corrections.csv excludes, and that the data still has.
    near_duplicates: list[NearDuplicates]
    # Cross-validated. None if no label was checked, or the backbone may have seen these images.
    probe_accuracy: float | None
    suspect_labels: list[SuspectLabel] | None  # This and the next are None if not checked.
    outliers: list[AuditedImage] | None
    blank: list[AuditedImage]
    dark: list[AuditedImage]
    blurred: list[AuditedImage]
    path: str  # The path of the HTML page. The next two fields are paths of CSV files.
    corrections: str
    groups: str
    next_steps: list[NextStep]  # Ways to apply corrections.csv. One is enough.
    html: str = dataclasses.field(repr=False)  # Not in the JSON.

    @property
    def convert_flags(self) -> str:
        """The flag that gives the review to `convert`, quoted for a shell."""
        return f"--corrections={shlex.quote(self.corrections)}"

    @property
    def leak_advice(self) -> str | None:
        """How to end the leaks, if any set of near-duplicates has one."""
        if not any(duplicates.num_leaked for duplicates in self.near_duplicates):
            return None
        return (
            "To end a leak and keep the splits, exclude that set's evaluation images. Or convert "
            f"with --groups={shlex.quote(self.groups)} --resplit --overwrite, and no --extend. "
            "That draws every split again, with each set on one side. Scores then do not compare "
            "with earlier ones, and earlier runs will have trained on new evaluation images."
        )

    def _repr_html_(self) -> str:
        return tables.wrap_in_iframe(self.html)


class InputCost(Result):
    images_per_second: float
    cpu_ms_per_image: float  # After the first epoch.
    bytes_per_image: float
    image_size: int | str  # 224, or "96x576".
    target_rate: int
    host_cores_needed: int
    mode: str | None = None  # What was measured: cached, streamed or mixed.
    cached_share: float | None = None
    first_epoch_cpu_ms_per_image: float | None = None


# The results of preflight.


class CheckOutcome(Result):
    name: str
    status: str  # passed, warning, failed or skipped.
    detail: str
    fix: str
    code: str | None = None  # The cause, if the check failed or warns.


class Estimate(Result):
    """Estimates a run's time and cost, start-up included. Each list is [minimum, maximum]."""

    hours: list[float]
    dollars: list[float]
    limited_by: str  # chips or host.
    total_flops: float  # The total for the remaining steps, evaluations included.
    cpu_ms_per_image: float
    probe_fit_hours: list[float] | None  # The part of `hours` in which a host fits a probe.
    chip_price: list[float]  # The price in dollars per chip per hour.
    price_date: str | None  # The date of the list price, or None if the user gave a price.
    advice: str | None  # `cpu`, or a smaller TPU's type.


class Checks(Result):
    ok: bool
    checks: list[CheckOutcome]
    total_steps: int | None  # The run's last step. None if it could not be planned.
    hbm_limit_bytes: int
    hbm_bytes: int | None
    eval_hbm_bytes: int | None
    flops: float | None
    suggested_grad_accum_steps: int | None
    largest_batch_size: int | None
    estimated_hbm_bytes: int | None  # Only where the compiler gave no figure.
    estimated_eval_hbm_bytes: int | None
    estimate: Estimate | None


class Compiler(Result):
    compiler_python: str


# The results of models.


class Architecture(Result):
    """`gmacs` is billions of multiply-adds, in one image's forward pass at `image_size`."""

    model_name: str
    family: str
    million_parameters: float
    image_size: int
    gmacs: float


class KnownWeights(Result):
    """`verified` says that the published file has been compared with its own library."""

    init_from: str
    model_name: str
    million_parameters: float
    image_size: int
    gmacs: float
    num_classes: int
    trained_on: str
    licence: str
    verified: bool


class Catalog(Result):
    architectures: list[Architecture]
    weights: list[KnownWeights]


# The results of job.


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
    exit_code: int | None  # The job's exit code, once the job has ended.
    checks: list[CheckOutcome] | None = None  # The preflight checks, set by `submit`.
    estimate: Estimate | None = None


class JobLog(Result):
    name: str
    log: str


class JobPlan(Result):
    name: str
    folder: str  # Where tputrain itself is staged.
    uploads: list[dict[str, str]]  # Each has `source` and `url`.
    commands: dict[str, list[str] | None]  # `start`, `train` and `delete`.
    startup_script: str
    shutdown_script: str
