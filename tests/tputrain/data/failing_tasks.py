"""Stand-ins for `shards.write_task`. Beam's workers import them, and cannot import conftest."""

import os
import signal

from tputrain.data.convert import shards, tfrecord


def write_and_die(marks, is_once, task):
    """Is killed after some records of one shard."""
    name = task.destination.name
    with open(marks / name, "a") as file:
        print(os.getpid(), file=file)
    is_retry = len((marks / name).read_text().split()) > 1
    if name.startswith("train-00003") and not (is_once and is_retry):
        framed, written = tfrecord.framed, []

        def frame_or_die(record):
            written.append(record)
            if len(written) == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            return framed(record)

        tfrecord.framed = frame_or_die
    return shards.write_task(task)


def write_changed(photo, task):
    photo.write_bytes(b"changed")
    return shards.write_task(task)


def write_to_full_disk(task):
    raise OSError(28, "No space left on device", task.destination.folder)
