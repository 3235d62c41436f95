"""Reads and writes checkpoints. Variables are stored by name, so every engine can read them.

A checkpoint is several files that share a prefix, such as `FOLDER/model.ckpt-100`.
"""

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
EMA_SUFFIX = "/ExponentialMovingAverage"  # A variable's EMA has its name plus this suffix.

_FILE = re.compile(r"model\.ckpt-(\d+)\..+")
_STATE_FILE = "checkpoint"


def prefix(folder: str, step: int) -> str:
    return storage.join(folder, f"model.ckpt-{step}")


def step_of(prefix: str) -> int:
    return int(prefix.rpartition("-")[2])


def check_folder_name(flag: str, folder: str) -> None:
    """Refuses a folder whose path has glob characters. `flag` is the flag that gave it."""
    if re.search(r"[*?\[\\]", folder):
        raise UserError(
            f"--{flag} {folder} contains one of * ? [ \\, which TensorFlow treats as a glob when "
            "it reads checkpoints. Choose a path without them.",
            code="glob_in_path",
        )


def steps(folder: str) -> list[int]:
    """Returns the steps of the folder's complete checkpoints, in ascending order."""
    # TensorFlow writes the index last, so a checkpoint that has one is complete.
    return sorted(step for step, name in _files(folder) if name.endswith(".index"))


def is_own_file(name: str) -> bool:
    """Whether this module writes files of that name."""
    return name == _STATE_FILE or bool(_FILE.fullmatch(name))


def _files(folder: str) -> list[tuple[int, str]]:
    """Returns the step and the name of every checkpoint file in the folder."""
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


def model_weights(prefix: str, prefer_ema: bool) -> dict[str, np.ndarray]:
    """Reads the model's variables, or their moving averages, without the optimizer's state."""
    values = read(prefix)
    weights = {}
    for name, value in values.items():
        # Optimizer slots and moving averages are named WEIGHT/SUFFIX.
        is_slot_or_average = name.rpartition("/")[0] in values
        if name == STEP or is_slot_or_average:
            continue
        weights[name] = values.get(name + EMA_SUFFIX, value) if prefer_ema else value
    return weights


def restore(prefix: str, variables: Mapping[str, tf.Variable]) -> None:
    import tensorflow as tf

    reader = tf.train.load_checkpoint(prefix)
    for name, variable in variables.items():
        variable.assign(reader.get_tensor(name))


def check_fit(prefix: str, variables: Mapping[str, tf.Variable]) -> None:
    """Refuses a checkpoint that lacks one of the variables, or has it in another shape."""
    import tensorflow as tf

    shapes = tf.train.load_checkpoint(prefix).get_variable_to_shape_map()
    for name, variable in variables.items():
        if shapes.get(name) != list(variable.shape):
            raise UserError(
                f"{prefix} is a checkpoint of another model. This model needs {name} of shape "
                f"{list(variable.shape)}, and the checkpoint has {shapes.get(name, 'none')}. Undo "
                "the change to the model, or choose a new --model_dir.",
                code="checkpoint_mismatch",
            )


def find_damage(prefix: str) -> str | None:
    """Returns what is wrong with a checkpoint, or None. Reading a tensor verifies its checksum."""
    import tensorflow as tf

    errors = tf.errors
    try:
        reader = tf.train.load_checkpoint(prefix)
        for name in {STEP, *reader.get_variable_to_shape_map()}:
            if not np.isfinite(reader.get_tensor(name)).all():
                return f"{name} is not finite"
    except (errors.PermissionDeniedError, errors.UnavailableError, errors.AbortedError):
        raise  # The file could not be reached, which does not mean that it is damaged.
    except (errors.OpError, IndexError, RuntimeError, ValueError) as error:
        return " ".join(str(getattr(error, "message", error)).split())[:200]
    return None


def write_state_file(prefix: str) -> None:
    """Writes the `checkpoint` file, from which Estimator and other tools learn the latest one."""
    folder, _, name = prefix.rpartition("/")
    content = f'model_checkpoint_path: "{name}"\nall_model_checkpoint_paths: "{name}"\n'
    storage.write_bytes(storage.join(folder, _STATE_FILE), content.encode())


def copy(source: str, folder: str) -> str:
    """Copies the checkpoint with the prefix `source` into `folder`. Returns the copy's prefix."""
    import tensorflow as tf

    target = prefix(folder, step_of(source))
    for suffix in (".data-00000-of-00001", ".index"):
        # With gfile, a deleted checkpoint raises the same NotFoundError as reading it would.
        with storage.atomic(target + suffix) as partial:
            tf.io.gfile.copy(source + suffix, partial, overwrite=True)
    return target


def remove(folder: str, step: int) -> None:
    """Removes a checkpoint. The index goes first, so a half-removed one never looks complete."""
    names = [name for file_step, name in _files(folder) if file_step == step]
    for name in sorted(names, key=lambda name: not name.endswith(".index")):
        storage.remove(storage.join(folder, name))


def remove_unfinished(folder: str) -> None:
    """Removes what a killed writer left. Only the folder's one writer may call this."""
    finished = steps(folder)
    for step, name in _files(folder):
        if step not in finished or ".tempstate" in name:
            storage.remove(storage.join(folder, name))
    storage.remove_partial_files(folder)


def prune(folder: str, newest: int, keep: int, period: Callable[[float], int]) -> None:
    """Removes old checkpoints. Those after the step `newest` are left alone.

    Keeps the last `keep` (0 keeps all), and the last one of each earlier period of time. `period`
    maps a file's modification time to the number of its period.
    """
    present = [step for step in steps(folder) if step <= newest]
    if not keep or len(present) <= keep:
        return
    periods = [period(modified(prefix(folder, step) + ".index")) for step in present]
    for index, step in enumerate(present[:-keep]):
        if periods[index] == periods[index + 1]:
            remove(folder, step)


def modified(path: str) -> float:
    """Returns a file's modification time, in seconds since the epoch."""
    return storage.stat(path)[1] / 1e9
