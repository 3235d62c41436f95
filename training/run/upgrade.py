"""Brings the content of an older run's config.yaml to the current format.

A step states each key that its format added, with the value that does what runs did before. So no
stored run depends on a default, and defaults are free to change.
"""

from __future__ import annotations

import copy
from typing import Any

FORMAT_VERSION = 5

Content = dict[str, Any]


def upgrade(stored: Content) -> Content:
    """A copy in the current format. Content of a newer format is returned as it is."""
    content = copy.deepcopy(stored)
    while content["format_version"] < FORMAT_VERSION:
        content["format_version"] += 1
        _STEPS[content["format_version"]](content)
    return content


def _to_format_2(content: Content) -> None:
    _add(content, "train", lr_decay_after_warmup=False)
    _add(content, "data", pixel_range=None, encoding=None)


def _to_format_3(content: Content) -> None:
    _add(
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
    _add(content, "train", layer_decay=1.0, ema_warmup=True, probe=None, probe_mb=2048)
    _add(content, "eval", cost_share=0.0)
    _add(content, "data", interpolation="bicubic", whole_image=None, erase_prob=0.0)


def _to_format_4(content: Content) -> None:
    _add(content, "eval", tta=False)
    _add(content, "data", flip_order="random", cache_records_mb=None)
    # Until format 4, `data.cache` held only records. Cached images are shrunk, which changes the
    # pixels; turning the whole cache off would change the order.
    _add(content, "data", cache_images=False)


def _to_format_5(content: Content) -> None:
    # These keys never had an effect. Only upstream's command line still takes them.
    del content["data"]["resize"], content["data"]["tfds_split"], content["model"]["local_pooling"]
    del content["runtime"]["use_async_checkpointing"], content["runtime"]["strategy"]
    content |= {"run_id": None, "weights_id": None, "data_set_ids": {}}
    # Format 4 always cached images, even in an older run that it resumed and so rewrote.
    _add(content, "data", cache_images=True, antialias=False, crop_mode="center")
    _add(content, "data", even_shares=False, guess_labels=True)


def _add(content: Content, section: str, **values: Any) -> None:
    content[section] = values | content[section]


_STEPS = {2: _to_format_2, 3: _to_format_3, 4: _to_format_4, 5: _to_format_5}
