"""Checkpoint files: name-based, so that any engine on either stack reads what another wrote."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from hparams.errors import UserError
from tpu_utils import storage

if TYPE_CHECKING:
    import tensorflow as tf

STEP = "global_step"
AVERAGE = "/ExponentialMovingAverage"

_FILE = re.compile(r"model\.ckpt-(\d+)\..+")


def prefix(folder: str, step: int) -> str:
    return storage.join(folder, f"model.ckpt-{step}")


def step_of(prefix: str) -> int:
    return int(prefix.rpartition("-")[2])


def check_folder_name(flag: str, folder: str) -> None:
    if re.search(r"[*?\[\\]", folder):
        raise UserError(
            f"--{flag} {folder} holds one of * ? [ \\, which TensorFlow takes for a pattern when "
            "it reads checkpoints. Choose a path without them.",
            code="glob_in_path",
        )


def steps(folder: str) -> list[int]:
    """In rising order. TensorFlow writes a checkpoint's index last."""
    return sorted(step for step, name in _files(folder) if name.endswith(".index"))


def _files(folder: str) -> list[tuple[int, str]]:
    matches = map(_FILE.fullmatch, storage.names_in(folder))
    return [(int(match[1]), match[0]) for match in matches if match]


def save(prefix: str, variables: Mapping[str, tf.Variable | np.ndarray]) -> None:
    import tensorflow as tf

    # The raw op, because v1's Saver rejects distributed variables and Keras 3 renames weights.
    with tf.device("CPU:0"):
        tf.raw_ops.SaveV2(
            prefix=prefix,
            tensor_names=list(variables),
            shape_and_slices=[""] * len(variables),
            tensors=[tf.convert_to_tensor(value) for value in variables.values()],
        )


def read(prefix: str) -> dict[str, np.ndarray]:
    import tensorflow as tf

    reader = tf.train.load_checkpoint(prefix)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def restore(prefix: str, variables: Mapping[str, tf.Variable]) -> None:
    import tensorflow as tf

    reader = tf.train.load_checkpoint(prefix)
    for name, variable in variables.items():
        variable.assign(reader.get_tensor(name))


def check_fit(prefix: str, variables: Mapping[str, tf.Variable]) -> None:
    import tensorflow as tf

    shapes = tf.train.load_checkpoint(prefix).get_variable_to_shape_map()
    for name, variable in variables.items():
        if shapes.get(name) != list(variable.shape):
            raise UserError(
                f"{prefix} holds another model: this one needs {name} of shape "
                f"{list(variable.shape)}, and it has {shapes.get(name, 'none')}. Put the model "
                "back as it was, or choose a new --model_dir.",
                code="checkpoint_mismatch",
            )


def damage(prefix: str) -> str | None:
    """What is wrong with a checkpoint, if anything. Reading a tensor verifies its checksum."""
    import tensorflow as tf

    errors = tf.errors
    try:
        reader = tf.train.load_checkpoint(prefix)
        for name in {STEP, *reader.get_variable_to_shape_map()}:
            if not np.isfinite(reader.get_tensor(name)).all():
                return f"{name} is not finite"
    except (errors.PermissionDeniedError, errors.UnavailableError, errors.AbortedError):
        raise  # The fault is the way to the file, not the file.
    except (errors.OpError, IndexError, RuntimeError, ValueError) as error:
        return " ".join(str(getattr(error, "message", error)).split())[:200]
    return None


def point_at(prefix: str) -> None:
    """Writes the `checkpoint` file, by which Estimator and other tools find the newest one."""
    folder, _, name = prefix.rpartition("/")
    content = f'model_checkpoint_path: "{name}"\nall_model_checkpoint_paths: "{name}"\n'
    storage.write_bytes(storage.join(folder, "checkpoint"), content.encode())


def copy(source: str, folder: str) -> str:
    import tensorflow as tf

    target = prefix(folder, step_of(source))
    for suffix in (".data-00000-of-00001", ".index"):
        # Through TensorFlow, so that a checkpoint that has gone raises what reading it would.
        with storage.atomic(target + suffix) as partial:
            tf.io.gfile.copy(source + suffix, partial, overwrite=True)
    return target


def remove(folder: str, step: int) -> None:
    names = [name for own, name in _files(folder) if own == step]
    for name in sorted(names, key=lambda name: not name.endswith(".index")):
        storage.remove(storage.join(folder, name))


def remove_unfinished(folder: str) -> None:
    """Clears away what a killed writer left. Only the folder's one writer may call this."""
    finished = steps(folder)
    for step, name in _files(folder):
        if step not in finished or ".tempstate" in name:
            storage.remove(storage.join(folder, name))
    storage.remove_partial_files(folder)


def prune(folder: str, newest: int, keep: int, period: Callable[[float], int]) -> None:
    """Keeps the last `keep` checkpoints up to step `newest`, and the last of each earlier period.
    `period` numbers the period that a file's time falls in."""
    present = [step for step in steps(folder) if step <= newest]
    if not keep or len(present) <= keep:
        return
    periods = [period(modified(prefix(folder, step) + ".index")) for step in present]
    for index, step in enumerate(present[:-keep]):
        if periods[index] == periods[index + 1]:
            remove(folder, step)


def modified(path: str) -> float:
    return storage.stat(path)[1] / 1e9
