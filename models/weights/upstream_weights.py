"""Reads the EfficientNet checkpoints of google/automl and tensorflow/tpu."""

from __future__ import annotations

import collections
import re

import numpy as np
import tensorflow as tf

from hparams import architectures, overrides
from hparams.config import Config
from hparams.errors import UserError
from hparams.overrides import Overrides
from models import efficientnet_blocks
from models.parts import CLASSIFIER
from tpu_utils import checkpoints, storage

# Optimizer slots and averages go on after the weight's name, so they do not match.
_VARIABLE = re.compile(
    r"(?:.*/)?(?P<scope>stem|head|blocks_\d+)(?:(?<=head)_1)?/(?P<se>se/)?(?:tpu_)?"
    r"(?P<kind>conv2d|depthwise_conv2d|batch_normalization|dense)(?:_(?P<number>\d+))?/"
    r"(?:depthwise_)?(?P<weight>kernel|bias|gamma|beta|moving_mean|moving_variance)"
)


def find(path: str) -> str | None:
    """The prefix of the checkpoint that `path` names; of the latest, if it is a folder."""
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", path)
    if storage.exists(f"{prefix}.index"):
        return prefix
    # Not by the `checkpoint` file, which in a download names a folder of the publisher's.
    names = [n.removesuffix(".index") for n in storage.names_in(path) if n.endswith(".index")]
    names.sort(key=lambda name: [int(digits) for digits in re.findall(r"\d+", name)])
    return storage.join(path, names[-1]) if names else None


def read(prefix: str, prefer_ema: bool) -> tuple[Overrides, dict[str, np.ndarray]]:
    try:
        reader = tf.train.load_checkpoint(prefix)
        stored = reader.get_variable_to_shape_map()
        ema = checkpoints.AVERAGE if prefer_ema else ""
        weights = {
            ours: reader.get_tensor(name + ema if name + ema in stored else name)
            for name, ours in _our_names(list(stored)).items()
        }
    except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
        raise UserError(
            f"Cannot read the checkpoint {prefix} ({error}). Copy it again.", code="damaged_weights"
        ) from error
    return _architecture(weights, prefix), weights


def _our_names(names: list[str]) -> dict[str, str]:
    """Upstream numbers each kind of layer in a block in order; we name them by their role."""
    scopes = collections.defaultdict(list)
    for match in filter(None, map(_VARIABLE.fullmatch, names)):
        scopes[match["scope"], bool(match["se"])].append(match)
    ours = {}
    for (scope, is_se), matches in scopes.items():
        found = sorted({_layer(match) for match in matches})
        for kind, names_in_order in _layer_names(scope, is_se, [kind for kind, _ in found]).items():
            layers = dict(zip((f for f in found if f[0] == kind), names_in_order, strict=False))
            for match in matches:
                if _layer(match) in layers:
                    ours[match[0]] = f"{layers[_layer(match)]}/{match['weight']}"
    return ours


def _layer(match: re.Match[str]) -> tuple[str, int]:
    return match["kind"], int(match["number"] or 0)


def _layer_names(scope: str, is_se: bool, kinds: list[str]) -> dict[str, list[str]]:
    """For each kind of layer, our names in upstream's order. `kinds` lists the scope's layers."""
    if scope in ("stem", "head"):
        return {"conv2d": [scope], "batch_normalization": [f"{scope}_bn"], "dense": [CLASSIFIER]}
    block = scope.replace("blocks_", "block")
    if is_se:
        return {"conv2d": [f"{block}_se_reduce", f"{block}_se_expand"]}
    expand = [f"{block}_expand"] * (kinds.count("conv2d") > 1)
    depthwise = [f"{block}_depthwise"] * ("depthwise_conv2d" in kinds)
    project = [f"{block}_project"]
    return {
        "conv2d": expand + project,
        "depthwise_conv2d": depthwise,
        "batch_normalization": [f"{name}_bn" for name in expand + depthwise + project],
    }


def _architecture(weights: dict[str, np.ndarray], prefix: str) -> Overrides:
    """The keys of the one model whose blocks have these widths, which no two models share."""
    widths = {name: w.shape[-1] for name, w in weights.items() if name.endswith("_project/kernel")}
    for name in architectures.ARCHITECTURES:
        for guard in (False, True) if architectures.family(name) == "efficientnet" else ():
            keys = {"model.model_name": name, "model.rounding_guard": guard}
            config = overrides.apply(Config(), architectures.defaults(name), keys)
            blocks = enumerate(efficientnet_blocks.expand(config.model))
            if widths == {f"block{index}_project/kernel": block.width for index, block in blocks}:
                return {
                    **keys,
                    "model.normalization": config.model.normalization,
                    "eval.isize": config.eval.isize,
                    "data.preprocessing": config.preprocessing,
                }
    raise UserError(
        f"The checkpoint {prefix} is not of a known EfficientNet ({len(widths)} blocks found). "
        "Use one that upstream's TPUEstimator trainer wrote, with variables such as "
        "efficientnetv2-s/stem/conv2d/kernel.",
        code="unsupported_architecture",
    )
