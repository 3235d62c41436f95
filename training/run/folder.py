"""A run's folder: its config, its checkpoints, its metrics and the model that it chose."""

from __future__ import annotations

import dataclasses
import os
import re
from dataclasses import dataclass
from typing import Any

import yaml

from hparams import Config, architectures, errors, overrides
from hparams.errors import UserError
from tpu_utils import access, checkpoints, model_code, storage
from training.run import history, result_files
from training.run.archive import Archive
from training.run.upgrade import FORMAT_VERSION, upgrade

SHARDS = "shards"  # Holds a folder to each conversion of a folder of images.
MODEL_CODE = "model_code"  # Holds the run's copy of a user's model file.

_HERE = "./"  # Begins a stored path that lies in the run's folder, which may move.
_PATH_KEYS = ("data.data_dir", "model.model_name")


@dataclass(frozen=True)
class Saved:
    """The content of config.yaml. Runs from before format 5 have no ids."""

    config: Config
    recipe: str
    last_step: int
    run_id: str | None = None
    weights_id: str | None = None  # Of the weights that it started from.
    # The id of each training split that it has had, by the step from which it trained on it.
    data_set_ids: dict[int, str] = dataclasses.field(default_factory=dict)

    def data_set_id_at(self, step: int) -> str | None:
        """Of the data that led to the checkpoint of this step."""
        starts = [start for start in self.data_set_ids if start < step]
        return self.data_set_ids[max(starts)] if starts else None

    def with_data_set(self, step: int, data_set_id: str) -> Saved:
        """Training goes on from `step` with this data."""
        ids = {start: each for start, each in self.data_set_ids.items() if start < step}
        if self.data_set_id_at(step) != data_set_id:
            ids[step] = data_set_id
        return dataclasses.replace(self, data_set_ids=ids)


# The fields that config.yaml has beside the config's sections.
_RECORD = [field.name for field in dataclasses.fields(Saved) if field.name != "config"]


class Run:
    def __init__(self, model_dir: str | os.PathLike) -> None:
        self.folder = storage.absolute(model_dir)
        checkpoints.check_folder_name("model_dir", self.folder)
        self.archive = Archive(storage.join(self.folder, "archive"))
        self._config_path = storage.join(self.folder, "config.yaml")
        self._metrics_path = storage.join(self.folder, "metrics.json")
        self._code_folder = storage.join(self.folder, MODEL_CODE)

    def exists(self) -> bool:
        return storage.exists(self._config_path)

    def read(self) -> Saved:
        access.probe(self.folder, write=False)
        path = self._config_path
        if not self.exists():
            raise UserError(
                f"{self.folder} holds no run: it has no config.yaml. Give the --model_dir that "
                "`tputrain train` wrote to.",
                code="no_run",
            )
        try:
            values = upgrade(dict(yaml.safe_load(storage.read_bytes(path))))
            if values.pop("format_version") > FORMAT_VERSION:
                raise UserError(
                    f"{path} was written by a newer tputrain. Upgrade to read it.",
                    code="newer_format",
                )
            record = {name: values.pop(name) for name in _RECORD}
        except (yaml.YAMLError, KeyError, TypeError, ValueError):
            raise UserError(
                f"{path} is damaged, or is another program's. Choose a new --model_dir; "
                "--init_from starts from another trainer's weights.",
                code="damaged_config",
            ) from None
        return Saved(self._with_full_paths(overrides.apply(Config(), values)), **record)

    def write(self, saved: Saved) -> None:
        values = {
            "format_version": FORMAT_VERSION,
            **{name: getattr(saved, name) for name in _RECORD},
            **dataclasses.asdict(self._with_relative_paths(saved.config)),
        }
        content = yaml.safe_dump(values, sort_keys=False, allow_unicode=True, encoding="utf-8")
        if not self.exists() or storage.read_bytes(self._config_path) != content:
            storage.write_bytes(self._config_path, content)

    def keep_model_code(self, config: Config) -> Config:
        """Copies a user's model file into the run, and returns the config that names the copy."""
        name = config.model.model_name
        if not architectures.model_file(name) or self.has_model_code(config):
            return config
        return overrides.apply(
            config, {"model.model_name": model_code.copy(name, self._code_folder)}
        )

    def has_model_code(self, config: Config) -> bool:
        """Whether `config` names the run's own copy. Older runs name the user's file."""
        return config.model.model_name.startswith(f"{self._code_folder}/")

    def has_trained(self) -> bool:
        """False for a run that failed before its first checkpoint: it holds nothing to lose."""
        return any(checkpoints.steps(self.folder))

    def holds_probe(self) -> bool:
        """Whether it is a fitted probe, with no tuning to follow."""
        return self.exists() and self.has_trained() and self.read().config.train.probe == "only"

    def checkpoint(self, which: str | int | None = None) -> str:
        """The prefix of the run's model, or of the `last` or `best` checkpoint, or of a step's.

        The run's model is its best checkpoint on validation, or else its last.
        """
        step = self.named_step(which)
        if step is not None:
            return self._whole(step)
        last = self._last()
        if which != "last" and checkpoints.step_of(last) == 0:
            raise UserError(
                f"{self.folder} has no trained checkpoint yet. Wait for `tputrain train` to write "
                "one, or run it again if it has stopped.",
                code="no_trained_checkpoint",
            )
        return last

    def named_step(self, which: str | int | None) -> int | None:
        """The step that `which` stands for, or None for the last. It reads no checkpoint."""
        if which == "last":
            return None
        if which in (None, "best"):
            # Runs from before format 5 may have a best that their test split chose.
            best = self.archive.best() if which else self.archive.chosen()
            return best["step"] if best else None
        step, kept = str(which).removeprefix("model.ckpt-"), self._steps()
        if step not in map(str, kept):
            raise UserError(
                f"{self.folder} has no checkpoint {which!r}. --checkpoint takes last, best or one "
                f"of the steps {', '.join(map(str, kept))}.",
                code="no_such_checkpoint",
            )
        return int(step)

    def unread_checkpoint(self, which: str | int | None) -> str:
        """Like `checkpoint`, without TensorFlow, and so without a look for damage."""
        step = self.named_step(which)
        if step is None:
            step = max(self._steps(), default=0)
        copies = self._copies(step)
        if not copies or (step == 0 and which is None):
            raise UserError(
                f"{self.folder} has no trained checkpoint of step {step}. Wait for `tputrain "
                "train` to write one, or name another as MODEL_DIR/model.ckpt-STEP.",
                code="no_trained_checkpoint",
            )
        return copies[0]

    def publish(self, prefix: str, config: Config) -> None:
        """Makes a checkpoint just written the newest, and drops those no longer wanted."""
        checkpoints.point_at(prefix)
        origin = checkpoints.modified(self._config_path)
        seconds = config.runtime.keep_checkpoint_every_n_hours * 3600
        checkpoints.prune(
            self.folder,
            newest=checkpoints.step_of(prefix),
            keep=config.runtime.keep_checkpoint_max,
            period=lambda time: int((time - origin) / seconds),
        )

    def read_metrics(self, up_to: float = float("inf")) -> dict[str, list[dict[str, Any]]]:
        """The `training` and `evaluations` rows, without those past a step that is to be redone."""
        stored = result_files.read(self._metrics_path) or {}
        return {
            kind: [row for row in stored.get(kind, []) if row["step"] <= up_to]
            for kind in ("training", "evaluations")
        }

    def write_metrics(self, rows: dict[str, list[dict[str, Any]]]) -> None:
        storage.write_json(self._metrics_path, rows)

    def replace_with(self, other: Run) -> None:
        """Becomes `other`, a run that has not been evaluated. A kill in between leaves a run that
        has not trained, which the same command starts anew."""
        storage.remove(self.archive.folder)
        storage.remove(self._metrics_path)
        storage.remove(storage.join(self.folder, "eval"))
        for step in reversed(checkpoints.steps(self.folder)):
            checkpoints.remove(self.folder, step)
        saved = other.read()
        self.write(dataclasses.replace(saved, config=self.keep_model_code(saved.config)))
        history.write(self.folder, history.read(other.folder))
        for step in checkpoints.steps(other.folder):
            checkpoints.point_at(
                checkpoints.copy(checkpoints.prefix(other.folder, step), self.folder)
            )

    def _steps(self) -> list[int]:
        return sorted({*checkpoints.steps(self.folder), *checkpoints.steps(self.archive.folder)})

    def _copies(self, step: int) -> list[str]:
        folders = (self.folder, self.archive.folder)
        return [checkpoints.prefix(x, step) for x in folders if step in checkpoints.steps(x)]

    def _whole(self, step: int) -> str:
        fault = "its files are gone"
        for prefix in self._copies(step):
            damage = checkpoints.damage(prefix)
            if damage is None:
                return prefix
            fault = damage
        raise UserError(
            f"The checkpoint of step {step} in {self.folder} is damaged ({fault}). Choose another "
            "--checkpoint, such as last.",
            code="damaged_checkpoint",
        )

    def _last(self) -> str:
        for step in reversed(self._steps()):
            for prefix in self._copies(step):
                fault = checkpoints.damage(prefix)
                if fault is None:
                    return prefix
                errors.warn(
                    ("Passing over the damaged checkpoint %s: %s")
                    % (
                        prefix,
                        fault,
                    ),
                    code="damaged_checkpoint",
                )
        raise UserError(
            f"{self.folder} has no whole checkpoint. Wait for training to write one, or train "
            "again in a new --model_dir.",
            code="no_usable_checkpoint",
        )

    def _with_relative_paths(self, config: Config) -> Config:
        for name in _PATH_KEYS:
            path = overrides.get(config, name) or ""
            if path.startswith(f"{self.folder}/"):
                relative = path.removeprefix(f"{self.folder}/")
                config = overrides.apply(config, {name: _HERE + relative})
        return config

    def _with_full_paths(self, config: Config) -> Config:
        for name in _PATH_KEYS:
            path = overrides.get(config, name) or ""
            if path.startswith(_HERE):
                full = storage.join(self.folder, path.removeprefix(_HERE))
                config = overrides.apply(config, {name: full})
        # Before format 5, a run named its own shards by the folder that it had then.
        shards = re.search(rf"/({SHARDS}/[0-9a-f]{{12}})$", config.data.data_dir or "")
        if shards and storage.is_folder(storage.join(self.folder, shards[1])):
            return overrides.apply(config, {"data.data_dir": storage.join(self.folder, shards[1])})
        return config


def run_at(location: str) -> tuple[Run, str | None] | None:
    """The run of ours that `location` names, if it does, and which of its checkpoints.
    None stands for the run's model."""
    match = re.fullmatch(r"(.*?)(/archive)?(?:/model\.ckpt-(\d+))?", location)
    assert match
    if location.startswith("hf://") or not _is_run(match[1]):
        return None
    return Run(match[1]), match[3] or ("best" if match[2] else None)


def _is_run(folder: str) -> bool:
    path = storage.join(folder, "config.yaml")  # Upstream's runs have one too, with no version.
    return storage.exists(path) and b"format_version:" in storage.read_bytes(path)
