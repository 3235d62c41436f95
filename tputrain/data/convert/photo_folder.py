"""A --data_dir that holds images in class folders, in place of records."""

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
from input_pipeline.pixel_range import PixelRange
from input_pipeline.sources import digests, locate
from tpu_utils import storage
from tputrain.api.requests import Convert
from tputrain.api.results import Conversion
from tputrain.data import files, images
from tputrain.data.class_names import NameFile, tidy
from tputrain.data.convert import advice, conversion, extension, inputs, splits
from tputrain.data.convert import classes as class_map
from tputrain.data.convert.classes import Classes
from tputrain.data.convert.earlier import Earlier
from tputrain.data.convert.listing import Examples, Listing
from tputrain.data.convert.lookup import Lookup
from tputrain.data.convert.survey import Item
from tputrain.data.convert.target import ShardFolder

_log = logging.getLogger(__name__)
_CHECKPOINT_FILE = re.compile(r"\.data-\d+-of-\d+$")  # Named like a shard.
_MOST_LINES = 10
_CODES_THAT_NAME_CONVERT_FLAGS = (
    "no_images",
    "no_class_folders",
    "empty_split",
    "one_image_per_class",
)


class NewClass(UserError):
    """The folder has a class that the run lacks."""


def find(data: DataConfig, model_dir: str = "") -> Sequence[files.File]:
    """The files of `data.data_dir`, without the run's, if it is a folder of images. Else none."""
    folder = data.data_dir or ""
    try:
        records = locate.record_files(data)
    except UserError:  # Opening the data reports it.
        return []
    if records is None or not all(
        _CHECKPOINT_FILE.search(name) or images.is_image(files.at(storage.join(folder, name)))
        for name in records
    ):
        return []
    found = files.walk(folder)
    if model_dir.startswith(f"{folder}/"):
        run = f"{model_dir}/"
        found = files.Files(f for f in found if not storage.join(folder, f.name).startswith(run))
    return found if any("/" in file.name and images.is_image(file) for file in found) else []


def command(folder: str, target: str = "FOLDER") -> str:
    return f"`tputrain convert --input={shlex.quote(folder)} --data_dir={target}`"


@dataclasses.dataclass(frozen=True)
class PhotoFolder:
    path: str
    listing: Listing
    classes: Classes
    placed: dict[bytes, str] = dataclasses.field(default_factory=dict)  # Splits, by image digest.

    @classmethod
    def read(
        cls, data: DataConfig, found: Sequence[files.File], given: Sequence[str]
    ) -> PhotoFolder:
        """Numbers the classes as `convert` does with the `given` names, or else as a run does."""
        path, of_run = str(data.data_dir), data.class_names or ()
        with _flags_explained(path):
            listing = inputs.of_folder(path, found, data.encoding, set(map(tidy, of_run)))
            if given or not of_run:
                names = NameFile("--class_names", list(given), is_text=False) if given else None
                return cls(path, listing, class_map.number(listing, names))
        return cls(path, listing, _matched(listing, of_run, path))

    @property
    def splits(self) -> set[str]:
        return set(filter(None, self.listing.examples.splits))

    @property
    def stamp(self) -> str:
        return conversion.stamp_of(self.listing, (self.classes.names, self.classes.ids))

    def only(self, split: str) -> PhotoFolder:
        examples = Examples(example for example in self.listing.examples if example.split == split)
        listing = dataclasses.replace(self.listing, examples=examples)
        return dataclasses.replace(self, listing=listing)

    def split_as(self, earlier_shards: str) -> PhotoFolder:
        """Or a new draw would evaluate a run on images that it has trained on."""
        return dataclasses.replace(self, placed=digests.splits_by_image(earlier_shards))

    def numbered_after(self, old: Sequence[str]) -> PhotoFolder:
        """If the folder has all the `old` classes, they keep their ids and the others follow."""
        if not set(old) <= set(self.classes.names):
            return self
        names = list(dict.fromkeys([*old, *self.classes.names]))
        places = {name: class_id for class_id, name in enumerate(names)}
        ids = {label: places[self.classes.names[i]] for label, i in self.classes.ids.items()}
        return dataclasses.replace(self, classes=Classes(names, ids))

    def convert(self, folder: str, scale: PixelRange | None, one_split: str | None = None) -> None:
        """Splits the images as `convert` does by default, or puts them all in `one_split` to be
        scored. Then no pixel range is inferred, since the model would not be served with it."""
        examples, target = self.listing.examples, ShardFolder(folder)
        shares = {one_split: 1.0} if one_split else splits.shares_to_draw(examples, None, False)

        def placing(unit: list[Item]) -> str | None:
            split = self.placed.get(unit[0].stored_digest)
            return split if split in (shares or ()) else None

        with _flags_explained(self.path):
            done = conversion.write_listing(
                self.listing,
                self.classes,
                shares,
                scale,
                self.path,
                target,
                placing=placing,
                infers_range=not one_split,
            )
        self._warn(done)

    def extend(self, folder: str, scale: PixelRange | None) -> bool:
        """Adds the new images to an earlier conversion, if nothing else has changed."""
        try:
            earlier = Earlier(ShardFolder(folder))
            names = Lookup(self.listing.examples, lambda example: (printable(example.file.name),))
            is_drawn = self.splits <= {"train"}
            if not (
                earlier.manifest.class_names == self.classes.names
                and earlier.settings.stores_groups
                and is_drawn == bool(earlier.settings.shares)
                and all(record.name in names for record in earlier.records)
            ):
                return False
            checked = extension.check(earlier, self.listing, scale, self.path, Convert())
            known = sum(bool(earlier.matches(item)) for item in checked.items)
            unchanged = sum(
                record.name == printable(item.example.file.name)
                and record.class_ids == self.classes.of(item.example.labels)
                and (is_drawn or record.split == item.example.split)
                for item in checked.items
                for record in earlier.matches(item)
            )
            # A new copy of an earlier image is not passed over, as its class may differ.
            if not len(earlier.records) == unchanged == known:
                return False
            done = extension.add(earlier, checked, self.classes, Convert())
        except UserError:  # Converting anew gets past it, or else reports it.
            return False
        _log.info("Added %s image(s) to %s.", f"{sum((done.added or {}).values()):,}", folder)
        self._warn(done)
        return True

    def is_in(self, folder: str, scale: PixelRange | None) -> bool:
        """Whether a folder that was last brought up to `stamp` holds the whole conversion."""
        target = ShardFolder(folder)
        if not target.is_whole():
            return False
        done = Conversion(**target.claim["summary"], data_dir=folder, already_done=True)
        if scale and done.pixel_range and tuple(done.pixel_range) != scale:
            return False
        self._warn(done)
        return True

    def _warn(self, done: Conversion) -> None:
        skipped = [f"{each['path']}: {each['reason']}" for each in done.skipped]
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
        lines = [heading, *rows[:_MOST_LINES]]
        if len(rows) > _MOST_LINES:
            lines.append(f"... {command(self.path)} lists them all with --json.")
        return "\n  ".join(lines)


def _matched(listing: Listing, names: Sequence[str], path: str) -> Classes:
    ids = {tidy(name): class_id for class_id, name in enumerate(names)}
    times = collections.Counter(map(tidy, names))
    labels = sorted(listing.examples.labels)
    if strangers := [label for label in labels if label not in ids]:
        folded = {name.casefold(): name for name in ids}
        nearest = difflib.get_close_matches(strangers[0].casefold(), folded, n=1, cutoff=0)[0]
        others = f" It also lacks {abbreviate(strangers[1:])}." if strangers[1:] else ""
        raise NewClass(
            f"The run has no class {strangers[0]!r}; its nearest is {folded[nearest]!r}.{others} "
            f"Rename that folder in {printable(path)} or move it away, or train on these classes "
            "in a new --model_dir (--init_from starts from this run's weights).",
            code="unknown_class",
        )
    if twice := [label for label in labels if times[label] > 1]:
        raise UserError(
            f"The run has several classes named {twice[0]!r}. Name the folders by their classes' "
            "ids, and give the run's names as --class_names.",
            code="duplicate_class_name",
        )
    return Classes(list(names), {label: ids[label] for label in labels})


@contextlib.contextmanager
def _flags_explained(path: str) -> Iterator[None]:
    """The conversion's advice names flags that the command at hand does not take."""
    note = "(Convert first, and then give FOLDER as --data_dir here.)"
    try:
        with advice.offering(Convert(input=path, data_dir="FOLDER"), note):
            yield
    except advice.RefusalWithCommand:  # The note above the command explains its flags.
        raise
    except UserError as error:
        if error.code not in _CODES_THAT_NAME_CONVERT_FLAGS:
            raise
        raise UserError(
            f"{error} Those flags are for {command(path)}; then give FOLDER as --data_dir here.",
            code=error.code,
        ) from error
