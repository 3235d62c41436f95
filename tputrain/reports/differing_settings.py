"""The settings in which compared runs differ, without those that had no effect."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence

from hparams import Config, overrides, unused_keys
from hparams.keys import Affects
from training.run.folder import SHARDS, Run, RunRecord

# A probe takes no gradient step, so of the other keys it reads only those that name its inputs.
_PROBE_KEYS = overrides.keys_affecting(Affects.PROBE | Affects.EVALUATION | Affects.VARIABLES)
_PROBE_INPUTS = ("data.data_dir", "data.ds_name", "data.splits.", "train.ft_init_ckpt")


def table(runs: Sequence[Run]) -> dict[str, list[list[str]]]:
    """Returns a cell for each run, by the setting's name. A cell has the items of its value."""
    records = [run.read() for run in runs]
    rows = {}
    if len({record.recipe for record in records}) > 1:
        rows["recipe"] = [[record.recipe] for record in records]
    used_keys = [_used_keys(record.config) for record in records]
    for key in overrides.KEYS:
        cells = [_cell(key, run, record) for run, record in zip(runs, records, strict=True)]
        is_used = [key in keys for keys in used_keys]
        if any(is_used) and any(cell != cells[0] for cell in cells):
            rows[key] = [
                cell if used else ["not used"] for cell, used in zip(cells, is_used, strict=True)
            ]
    return rows


def _used_keys(config: Config) -> set[str]:
    keys = set(overrides.KEYS) - set(unused_keys.reasons(config))
    if config.train.probe == "only":
        return {key for key in keys if key in _PROBE_KEYS or key.startswith(_PROBE_INPUTS)}
    return keys


def _cell(key: str, run: Run, record: RunRecord) -> list[str]:
    value = overrides.get(record.config, key)
    if value is None:
        return ["unset"]
    if isinstance(value, tuple):
        return [str(item) for item in value]
    text = str(value)
    if not text.startswith(f"{run.folder}/"):
        return [text]
    # The run's own copies have paths that the user never gave.
    if text.startswith(f"{run.folder}/{SHARDS}/"):
        data_set_id = record.data_set_id_at(record.last_step) or "not known"
        return [f"a folder of images (id {data_set_id})"]
    return [posixpath.basename(text)]
