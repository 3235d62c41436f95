"""A --data_dir that holds images, in place of records."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import difflib
import logging
import re
import shlex
from collections.abc import Iterator, Sequence

from hparams.config import DataConfig
from hparams.errors import UserError, abbreviate, printable, warn
from input_pipeline import manifest
from input_pipeline.sources import locate
from tpu_utils import storage
from tputrain.api.requests import Convert
from tputrain.api.results import Conversion
from tputrain.data import files, images
from tputrain.data.class_names import NameFile, tidy
from tputrain.data.convert import (
    classes,
    corrections,
    doubts,
    inputs,
    listing,
    pipeline,
    plan,
    split,
    table,
    tasks,
    write,
)
from tputrain.data.convert.classes import Classes
from tputrain.data.convert.earlier import Earlier
from tputrain.data.convert.plan import Labelled, Plan
from tputrain.data.convert.target import ShardFolder

_log = logging.getLogger(__name__)
_CHECKPOINT_FILE = re.compile(r"\.data-\d+-of-\d+$")  # Named like a shard.
_MAX_LINES = 10
_CODES_THAT_NAME_CONVERT_FLAGS = ("no_images", "no_class_folders", "too_few_classes")


class NewClass(UserError):
    """The folder has a class that the run lacks."""


def is_one(data: DataConfig, model_dir: str = "") -> bool:
    """Whether `data.data_dir` is a folder of images."""
    folder = data.data_dir or ""
    try:
        records = locate.record_files(data)
    except UserError:  # Opening the data reports it.
        return False
    if records is None:
        return False
    for name in records:
        if not _CHECKPOINT_FILE.search(name) and not images.is_image(
            files.at(storage.join(folder, name))
        ):
            return False
    if storage.is_folder(folder) and storage.exists(storage.join(folder, corrections.FILE_NAME)):
        return True
    return any(
        "/" in file.name and images.is_image(file) for file in files_outside_run(folder, model_dir)
    )


def command(folder: str, target: str = "FOLDER") -> str:
    return f"`tputrain convert --input={shlex.quote(folder)} --data_dir={target}`"


@dataclasses.dataclass(frozen=True)
class PhotoFolder:
    path: str
    labelled: Labelled
    request: Convert  # The conversion that gives the images as the run takes them.

    @classmethod
    def read(
        cls, data: DataConfig, given: Sequence[str], model_dir: str, is_scored: bool
    ) -> PhotoFolder:
        """Numbers the classes as `convert` does with the `given` names, or else as a run does."""
        path = str(data.data_dir)
        of_run = data.class_names or ()
        request = Convert(
            input=path,
            encoding=data.encoding,
            pixel_range=as_flag(data.pixel_range),
            bands=as_flag(data.bands),
        )
        # The folders' names are the classes. Scoring takes every image, whatever split lists say.
        reading = dataclasses.replace(
            request, class_names="none", split_column="none" if is_scored else None
        )
        with _offering_convert(request):
            opened = inputs.of_folder(path, files_outside_run(path, model_dir))
            decisions = corrections.read(opened, request)
            listed = listing.read(opened, reading, decisions, (), set(map(tidy, of_run)))
            if given or not of_run:
                names = NameFile("--class_names", list(given), is_text=False) if given else None
                # A run's outputs are these names, whether or not some are alike.
                numbered = classes.number(listed, names, Convert(merge_classes=False))
            else:
                numbered = _matched(listed.origins, of_run, path)
        listed = dataclasses.replace(listed, table=numbered.applied_to(listed.table))
        # A run's folder is made before the images are checked, so this cannot wait for that.
        images.check_decoders(map(opened.stores.file, table.rows(listed.table)))
        return cls(path, Labelled(listed, numbered, decisions, opened.stores), request)

    @property
    def splits(self) -> set[str]:
        return set(table.distinct(table.kept(self.labelled.listing.table, "split")))

    @property
    def stamp(self) -> str:
        return pipeline.stamp(self.labelled, Convert())

    def numbered_after(self, old_names: Sequence[str]) -> PhotoFolder:
        """If the folder has all the old classes, they keep their ids and the others follow."""
        own = self.labelled.classes
        if not set(old_names) <= set(own.names):
            return self
        renumbered = own.reordered(old_names, range(len(own.names)))
        by_own_id = {str(x): renumbered.names.index(name) for x, name in enumerate(own.names)}
        listed = self.labelled.listing
        listed = dataclasses.replace(listed, table=Classes([], by_own_id).applied_to(listed.table))
        labelled = dataclasses.replace(self.labelled, listing=listed, classes=renumbered)
        return dataclasses.replace(self, labelled=labelled)

    def plan(self, earlier_data_dir: str | None = None) -> Plan:
        """Splits the images as `convert` does by default.

        Those in `earlier_data_dir` keep their splits and decisions, or a run would be evaluated on
        images that it has trained on.
        """
        earlier = _earlier(earlier_data_dir) if earlier_data_dir else None
        with _offering_convert(self.request):
            return plan.make(self.labelled, self.request, earlier, tasks.run_here)

    def write(self, planned: Plan, folder: str) -> None:
        self._warn(pipeline.write_whole(planned, self.request, ShardFolder(folder)))

    def write_for_scoring(self, folder: str, name: str, only_its_folder: bool) -> None:
        with _offering_convert(self.request):
            planned = plan.for_scoring(self.labelled, self.request, name, only_its_folder)
        self.write(planned, folder)

    def can_extend(self, planned: Plan, may_add: bool) -> bool:
        """Whether the plan's earlier shards can be brought up to date with no record changed."""
        earlier = planned.earlier
        if earlier is None or not earlier.folder.is_whole():
            return False
        changes = write.changes(planned, earlier)
        if changes.touches_records or changes.has_other_names:
            return False
        if changes.is_added.any() and not may_add:
            return False
        return (
            earlier.manifest.class_names == planned.classes.names
            and as_flag(earlier.settings.scale) == as_flag(planned.scaling.scale)
            and as_flag(earlier.manifest.bands) == self.request.bands
        )

    def extend(self, planned: Plan) -> None:
        assert planned.earlier is not None
        done = pipeline.extend(planned, planned.earlier, self.request)
        if done.added:
            _log.info("Added %s image(s) to %s.", f"{sum(done.added.values()):,}", done.data_dir)
        self._warn(done)

    def is_in(self, folder: str) -> bool:
        """Whether a folder that was last brought up to `stamp` holds the whole conversion."""
        shards = ShardFolder(folder)
        written = shards.manifest() if shards.is_whole() else None
        if written is None:
            return False
        scale = written.settings.scale if written.settings else written.pixel_range
        if scale and self.request.pixel_range not in (None, as_flag(scale)):
            return False
        if self.request.bands != as_flag(written.bands):
            return False
        self._warn(Conversion.from_json(shards.claim["summary"]))
        return True

    def _warn(self, done: Conversion) -> None:
        expected = (listing.NOT_LABELLED, split.TOO_FEW_TO_SCORE)  # In a partly labelled folder.
        counts = collections.Counter(each["reason"] for each in done.skipped)
        for reason in expected:
            if counts[reason]:
                _log.info("Leaving out %s image(s): %s.", f"{counts[reason]:,}", reason)
        skipped = [
            f"{each['path']}: {each['reason']}"
            for each in done.skipped
            if each["reason"] not in expected
        ]
        copies = [
            f"across {' and '.join(each['across'])}: {', '.join(each['paths'])}"
            for each in done.duplicates
        ]
        if skipped:
            heading = f"Leaving out {len(skipped):,} image(s) of {self.path}:"
            warn(self._listed(heading, skipped), code="skipped_images")
        if copies:
            heading = f"Keeping {len(copies):,} set(s) of identical files:"
            warn(self._listed(heading, copies), code="duplicate_images")

    def _listed(self, heading: str, rows: list[str]) -> str:
        lines = [heading, *rows[:_MAX_LINES]]
        if len(rows) > _MAX_LINES:
            lines.append(f"... {command(self.path)} lists them all with --json.")
        return "\n  ".join(lines)


def _earlier(data_dir: str) -> Earlier | None:
    """Returns what a data folder knows of its images. Other programs' records know nothing."""
    if not storage.exists(storage.join(data_dir, manifest.CLAIM_NAME)):
        return None
    return Earlier.if_any(ShardFolder(data_dir, is_written=False))


def as_flag(values: Sequence[float] | None) -> str | None:
    """Formats a pixel range or bands as the flag of `convert` takes them."""
    return ",".join(map(str, values)) if values else None


def files_outside_run(folder: str, model_dir: str) -> Iterator[files.File]:
    """Leaves out the run, which may lie among the images."""
    is_inside = model_dir.startswith(f"{folder}/")
    for file in files.walk(folder):
        if not (is_inside and storage.join(folder, file.name).startswith(f"{model_dir}/")):
            yield file


def _matched(labels: Sequence[str] | dict[str, str], names: Sequence[str], path: str) -> Classes:
    ids = {tidy(name): class_id for class_id, name in enumerate(names)}
    unknown = sorted(label for label in labels if label not in ids)
    if unknown:
        folded = {name.casefold(): name for name in ids}
        nearest = difflib.get_close_matches(unknown[0].casefold(), folded, n=1, cutoff=0)[0]
        others = f" It also lacks {abbreviate(unknown[1:])}." if unknown[1:] else ""
        raise NewClass(
            f"The run has no class {unknown[0]!r}; its nearest is {folded[nearest]!r}.{others} "
            f"Rename that folder in {printable(path)} or move it away, or train on these classes "
            "in a new --model_dir (--init_from starts from this run's weights).",
            code="unknown_class",
        )
    times = collections.Counter(map(tidy, names))
    repeated = sorted(label for label in labels if times[label] > 1)
    if repeated:
        raise UserError(
            f"The run has several classes named {repeated[0]!r}. Name the folders by their "
            "classes' ids, and give the run's names as --class_names.",
            code="duplicate_class_name",
        )
    return Classes(list(names), {label: ids[label] for label in labels})


@contextlib.contextmanager
def _offering_convert(request: Convert) -> Iterator[None]:
    """A refusal names flags of `convert`, which the command at hand does not take."""
    note = "(Convert first, and then give FOLDER as --data_dir here.)"
    try:
        with doubts.offering_commands(dataclasses.replace(request, data_dir="FOLDER"), note):
            yield
    except UserError as error:
        if error.code in _CODES_THAT_NAME_CONVERT_FLAGS and not getattr(error, "readings", ()):
            convert = command(str(request.input))
            advice = f"Those flags are for {convert}; then give FOLDER as --data_dir here."
            error.args = (f"{error} {advice}",)
        raise
