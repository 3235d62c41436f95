"""The request to convert a data set."""

from tputrain.api.fields import StrPath, StrPaths, Texts, flag
from tputrain.api.requests.base import ReadsText


class Convert(ReadsText):
    """Turn labelled images into shuffled, sharded TFRecords and a manifest.

      tputrain convert --input=photos --data_dir=data
      tputrain convert --input=photos --labels=labels.csv --data_dir=gs://BUCKET/data

    --dry_run shows how the input is read. A column is given by its title, or by its number from 1.
    If it is interrupted, run it again."""

    input: StrPaths = flag(
        "", "A folder, archive or https:// address of images; Parquet, .npz, CIFAR or MNIST files."
    )
    data_dir: StrPath = flag("", "A new or empty folder for the records: local, gs:// or s3://.")
    labels: StrPaths | None = flag(None, "A CSV or JSON of files and labels, or one label a line.")
    class_names: StrPath | None = flag(None, "Text, table or JSON file that names the classes.")
    split: str | None = flag(None, "Percentages to draw, such as 80/10/10; else its own, or 80/20.")
    resplit: bool = flag(False, "Pool the input's own splits and draw new ones.")
    dry_run: bool = flag(False, "Show what would be taken, and write nothing.")
    extend: bool = flag(False, "Add the new images and classes to a converted --data_dir.")
    overwrite: bool = flag(
        False, "Replace the conversion in --data_dir, once the new one is whole."
    )

    exclude: Texts | None = flag(None, "Leave out these files or folders, such as '*_mask.png'.")
    class_from: str | None = flag(
        None, "The class in a path: a folder level from 1, parent, name, or a regex with a group."
    )
    group_from: str | None = flag(None, "The group in a path, given as for --class_from.")
    split_list: StrPaths | None = flag(None, "A list of one split's files, or a table of splits.")

    file_column: str | None = flag(None, "The column that names the images.")
    label_column: Texts | None = flag(None, "The column of labels, or of one class's marks.")
    split_column: str | None = flag(None, "The column of splits, or none.")
    group_column: str | None = flag(None, "The column of patients or other groups, or none.")
    weight_column: str | None = flag(None, "The column of sample weights, or none.")
    split_values: str | None = flag(None, "What split cells mean, such as '0=validation,*=train'.")
    file_template: str | None = flag(None, "Makes a cell a file's name, such as '{}_green.png'.")
    file_ids: StrPath | None = flag(None, "A table of ids and files, if other files give the ids.")
    label_separator: str | None = flag(None, "What parts a cell's labels: a text, space or none.")
    label_pattern: str | None = flag(None, "A regex whose matches in a cell are its labels.")
    no_label: Texts | None = flag(None, "A label that stands for none, such as 'No Finding'.")
    unlabelled: str | None = flag(
        None,
        "Skip images without labels, keep those with a blank cell, or also those with no row.",
        choices=("skip", "keep", "keep_all"),
    )
    first_id: int | None = flag(None, "The id that the labels give the first class.", least=0)
    class_names_column: str | None = flag(None, "The column of --class_names that has the names.")
    drop_empty_classes: bool = flag(False, "Leave out the classes that have no image.")
    coarse_labels: bool = flag(False, "Take CIFAR-100's 20 superclasses as the classes.")
    corrections: StrPaths | None = flag(None, "A CSV of files and their right labels, from audit.")
    groups: StrPaths | None = flag(None, "A CSV of files and their groups, from audit.")

    transpose: bool | None = flag(None, "Swap the rows and columns of arrays, as EMNIST needs.")
    pixel_range: str | None = flag(None, "LOW,HIGH: black and white in arrays and deep files.")
    max_side: int | None = flag(None, "Shrink images whose longer side is over this many pixels.")
    record_format: str = flag("encoded", "How records hold images.", choices=("encoded", "raw"))
    num_shards: int | None = flag(None, "Training shards; other splits get theirs in proportion.")
    seed: int = flag(0, "Decides the split and the order of the records.", least=0)
    checksum: Texts | None = flag(None, "The SHA-256 of each https:// --input, in their order.")
