"""Converts the files of an older run to the current format when they are read.

The rest of the code can then assume the current format. There is one function for each file:
`upgrade` for config.yaml, `best_scores`, `metrics` and `history`.

A new config key needs no upgrade function if its default does what runs did before it existed. Any
other new key needs one, and so does a later change of that default.
"""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tpu_utils import storage

FORMAT_VERSION = 6

Content = dict[str, Any]


def upgrade(stored: Content, run_folder: str | None = None) -> Content:
    """Upgrades a copy of the content of config.yaml. A newer format is returned unchanged.

    Each format's upgrade function adds new keys, with values that keep the old behaviour. A key
    that no function adds gets its default, which must then keep the old behaviour.
    """
    content = copy.deepcopy(stored)
    while content["format_version"] < FORMAT_VERSION:
        content["format_version"] += 1
        _CONFIG_UPGRADES[content["format_version"]](content)
    if stored["format_version"] < 5 and run_folder:
        _make_shards_path_relative(content, run_folder)
    return content


def best_scores(stored: Content) -> Content:
    """Upgrades archive/best.json, or one entry of bests.json. What was not recorded is None."""
    scores = dict(stored)
    # Added in format 2.
    scores.setdefault("basis", None)
    scores.setdefault("num_seen", None)
    scores.setdefault("without_seen", None)
    # Added in format 5.
    scores.setdefault("images_id", None)
    return scores


def metrics(stored: Content, read_best: Callable[[], Content | None]) -> Content:
    """Upgrades metrics.json. `read_best` returns the upgraded archive/best.json, if there is one.

    Before format 5, a run recorded its evaluation setup only there, and not in each evaluation.
    """
    evaluations = stored.get("evaluations", [])
    if any("basis" not in row for row in evaluations):
        best = read_best()
        basis = best["basis"] if best else None
        evaluations = [{"basis": basis, **row} for row in evaluations]
    return {"training": stored.get("training", []), "evaluations": evaluations}


def history(stored_arrays: Content | None) -> Content:
    """Upgrades trained_on.npz. Format 1 has no such file, so its training images are unknown."""
    if stored_arrays is None:
        no_digests = np.zeros(0, np.uint64)
        stored_arrays = {"changes": "[[-1, null]]", "added_0": no_digests, "removed_0": no_digests}
    # Format 6 added the digests of the pixels.
    num_changes = len(json.loads(str(stored_arrays["changes"])))
    return {"has_pixels": [False] * num_changes, **stored_arrays}


def _to_format_2(content: Content) -> None:
    _add_keys(content, "train", lr_decay_after_warmup=False)
    _add_keys(content, "data", pixel_range=None, encoding=None)


def _to_format_3(content: Content) -> None:
    _add_keys(
        content,
        "model",
        widths=None,
        depths=None,
        num_heads=12,
        patch_size=None,
        position_grid=14,
        position_antialias=True,
        num_registers=0,
        pooling="token",
        layer_scale=None,
        ln_epsilon=1e-6,
    )
    _add_keys(content, "train", layer_decay=1.0, ema_warmup=True, probe=None, probe_mb=2048)
    _add_keys(content, "eval", cost_share=0.0)
    _add_keys(content, "data", interpolation="bicubic", whole_image=None, erase_prob=0.0)


def _to_format_4(content: Content) -> None:
    _add_keys(content, "eval", tta=False)
    _add_keys(content, "data", flip_order="random", cache_records_mb=None)
    # Until format 4, `data.cache` held only records. Cached images are shrunk, which changes the
    # pixels; turning the whole cache off would change the order.
    _add_keys(content, "data", cache_images=False)


def _to_format_5(content: Content) -> None:
    # These keys never had an effect. Only upstream's command line still takes them.
    del content["data"]["resize"]
    del content["data"]["tfds_split"]
    del content["model"]["local_pooling"]
    del content["runtime"]["use_async_checkpointing"]
    del content["runtime"]["strategy"]
    content.update(run_id=None, weights_id=None, data_set_ids={})
    # The release that wrote format 4 always cached images, even when it resumed an older run.
    _add_keys(content, "data", cache_images=True, antialias=False, crop_mode="center")
    _add_keys(content, "data", even_shares=False, guess_labels=True)


def _to_format_6(content: Content) -> None:
    content["shards_id"] = None
    if content["runtime"]["mixed_precision"] is False:  # It used to concern only the activations.
        _add_keys(content, "runtime", full_float32=False)


def _make_shards_path_relative(content: Content, run_folder: str) -> None:
    """Before format 5, a run stored the absolute path of its own shards. It may have moved."""
    match = re.search(r"/(shards/[0-9a-f]{12})$", content["data"]["data_dir"] or "")
    if match and storage.is_folder(storage.join(run_folder, match[1])):
        content["data"]["data_dir"] = f"./{match[1]}"


def _add_keys(content: Content, section: str, **values: Any) -> None:
    """Adds keys to a section of the config. A key that is already there keeps its value."""
    content[section] = values | content[section]


_CONFIG_UPGRADES = {
    2: _to_format_2,
    3: _to_format_3,
    4: _to_format_4,
    5: _to_format_5,
    6: _to_format_6,
}
