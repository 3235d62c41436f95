"""A run's folder: its config, its checkpoints, its metrics and its best checkpoint."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

import yaml

from hparams import Config, overrides
from hparams.errors import UserError
from tpu_utils import access, checkpoints, storage
from training import result_files
from training.archive import Archive
from training.upgrade import FORMAT_VERSION, upgrade


@dataclass(frozen=True)
class Saved:
    """The content of config.yaml."""

    config: Config
    recipe: str
    last_step: int


class Run:
    def __init__(self, model_dir: str | os.PathLike) -> None:
        self.folder = storage.absolute(model_dir)
        checkpoints.check_folder_name("model_dir", self.folder)
        self.archive = Archive(storage.join(self.folder, "archive"))
        self._config_path = storage.join(self.folder, "config.yaml")
        self._metrics_path = storage.join(self.folder, "metrics.json")

    def exists(self) -> bool:
        return storage.exists(self._config_path)

    def read(self) -> Saved:
        access.probe(self.folder, write=False)
        path = self._config_path
        if not self.exists():
            raise UserError(
                f"{self.folder} holds no run: it has no config.yaml. Give the --model_dir that "
                "`tputrain train` wrote to."
            )
        try:
            values = upgrade(dict(yaml.safe_load(storage.read_bytes(path))))
            if values.pop("format_version") > FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer tputrain. Upgrade to read it.")
            recipe, last_step = values.pop("recipe"), values.pop("last_step")
        except (yaml.YAMLError, KeyError, TypeError, ValueError):
            raise UserError(
                f"{path} is damaged, or is another program's. Choose a new --model_dir; "
                "--init_from starts from another trainer's weights."
            ) from None
        return Saved(overrides.apply(Config(), values), recipe, last_step)

    def write(self, saved: Saved) -> None:
        values = {
            "format_version": FORMAT_VERSION,
            "recipe": saved.recipe,
            "last_step": saved.last_step,
            **dataclasses.asdict(saved.config),
        }
        content = yaml.safe_dump(values, sort_keys=False, allow_unicode=True, encoding="utf-8")
        if not self.exists() or storage.read_bytes(self._config_path) != content:
            storage.write_bytes(self._config_path, content)

    def has_trained(self) -> bool:
        """False for a run that failed before its first checkpoint: it holds nothing to lose."""
        return any(checkpoints.steps(self.folder))

    def checkpoint(self, which: str | int = "last") -> str:
        """The prefix of the `last` or `best` checkpoint, or of a step's."""
        if which == "last":
            found = checkpoints.newest_whole(self.folder)
            found = found or checkpoints.newest_whole(self.archive.folder)
            if found is None:
                raise UserError(
                    f"{self.folder} has no whole checkpoint. Wait for training to write one, or "
                    "train again in a new --model_dir."
                )
            return found
        prefix = self.named_checkpoint(which)
        if fault := checkpoints.damage(prefix):
            raise UserError(f"{prefix} is damaged ({fault}). Choose another --checkpoint.")
        return prefix

    def named_checkpoint(self, which: str | int) -> str:
        """The prefix of the `best` checkpoint or of a step's, which may yet be damaged."""
        step = self._best_step() if which == "best" else str(which).removeprefix("model.ckpt-")
        kept = {
            str(step): checkpoints.prefix(folder, step)
            for folder in (self.archive.folder, self.folder)
            for step in checkpoints.steps(folder)
        }
        if step not in kept:
            raise UserError(
                f"{self.folder} has no checkpoint {which!r}. --checkpoint takes last, best or one "
                f"of the steps {', '.join(sorted(kept, key=int))}."
            )
        return kept[step]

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

    def _best_step(self) -> str:
        best = self.archive.best()
        if best is None:
            raise UserError(
                f"{self.folder} has no best checkpoint, since none has been evaluated. Use "
                "--checkpoint=last, or run `tputrain eval --watch`."
            )
        return str(best["step"])
