"""What looking at data gives."""

import dataclasses
import shlex

from tputrain.api import tables
from tputrain.api.results.base import Result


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
    preview_dir: str | None = None


class _Labelled(Result):
    file: str  # As in the record's image/filename, else SHARD:INDEX.
    split: str
    label: str  # A class's name. Several are joined by |.


class AuditedImage(_Labelled):
    measure: float | None = None  # Of its flaw: contrast, brightness, sharpness or distance.


class SuspectLabel(_Labelled):
    suggested: str
    confidence: float  # The probe's probability that the label is wrong.
    believed_wrong: bool


class Twins(Result):
    images: list[AuditedImage]
    num_leaked: int | None


class Audited(Result):
    splits: dict[str, int]
    init_from: str | None  # Without it, there are no suspect labels and no outliers.
    num_eval_images: int  # In all the splits but that of training.
    num_leaked: int | None  # Those with a near-duplicate in training; None without that split.
    near_duplicates: list[Twins]
    # Out of fold. None where no label was checked, or the backbone may have learnt these images.
    probe_accuracy: float | None
    suspect_labels: list[SuspectLabel] | None  # This and the next are None if not checked.
    outliers: list[AuditedImage] | None
    blank: list[AuditedImage]
    dark: list[AuditedImage]
    blurred: list[AuditedImage]
    path: str  # The page's. The next two are the CSV files'.
    corrections: str
    groups: str
    html: str = dataclasses.field(repr=False)  # Not in the JSON.

    @property
    def convert_flags(self) -> str:
        """What takes the files back, as a shell reads it."""
        flags = [f"--corrections={shlex.quote(self.corrections)}"]
        flags += [f"--groups={shlex.quote(self.groups)}"] * bool(self.near_duplicates)
        return " ".join(flags + ["--resplit"] * bool(self.num_leaked))

    def _repr_html_(self) -> str:
        return tables.framed(self.html)


class InputCost(Result):
    images_per_second: float
    cpu_ms_per_image: float  # After the first epoch.
    bytes_per_image: float
    image_size: int
    target_rate: int
    host_cores_needed: int
    mode: str | None = None  # What was measured: cached, streamed or mixed.
    cached_share: float | None = None
    first_epoch_cpu_ms_per_image: float | None = None
