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
from models import efficientnet
from models.builder import CLASSIFIER
from tpu_utils import checkpoints, storage

# The name of a model's weight, such as efficientnet-b0/blocks_3/se/conv2d_1/kernel. The names of
# optimizer slots and moving averages have a further suffix, so they do not match.
_WEIGHT_NAME = re.compile(
    r"""
    (?:.*/)?
    (?P<scope>stem|head|blocks_\d+)(?:(?<=head)_1)?/  # The head's scope may be head_1.
    (?P<se>se/)?
    (?:tpu_)?(?P<layer_type>conv2d|depthwise_conv2d|batch_normalization|dense)(?:_(?P<number>\d+))?/
    (?:depthwise_)?(?P<weight>kernel|bias|gamma|beta|moving_mean|moving_variance)
    """,
    re.VERBOSE,
)


def find_checkpoint(path: str) -> str | None:
    """Returns the prefix of the checkpoint at `path`, or of the latest one if it is a folder."""
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", path)
    if storage.exists(f"{prefix}.index"):
        return prefix
    # The `checkpoint` file is of no use: in a download, it has a path on the publisher's machine.
    index_files = [name for name in storage.names_in(path) if name.endswith(".index")]
    if not index_files:
        return None
    latest = sorted(index_files, key=_numbers_in)[-1]
    return storage.join(path, latest.removesuffix(".index"))


def _numbers_in(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", name)]


def read(prefix: str, prefer_ema: bool) -> tuple[Overrides, dict[str, np.ndarray]]:
    """Returns the config keys of the checkpoint's model, and its weights under our names."""
    weights = {}
    try:
        reader = tf.train.load_checkpoint(prefix)
        stored_names = reader.get_variable_to_shape_map().keys()
        for name, our_name in _map_variable_names(list(stored_names)).items():
            ema_name = name + checkpoints.EMA_SUFFIX
            use_ema = prefer_ema and ema_name in stored_names
            weights[our_name] = reader.get_tensor(ema_name if use_ema else name)
    except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
        raise UserError(
            f"Cannot read the checkpoint {prefix} ({error}). Download or copy it again.",
            code="damaged_weights",
        ) from error
    return _identify_architecture(weights, prefix), weights


def _map_variable_names(names: list[str]) -> dict[str, str]:
    """Returns our name for each of upstream's model weights, and leaves out other variables."""
    matches_by_scope = collections.defaultdict(list)
    for name in names:
        if match := _WEIGHT_NAME.fullmatch(name):
            matches_by_scope[match["scope"], bool(match["se"])].append(match)

    our_names = {}
    for (scope, is_se), matches in matches_by_scope.items():
        layer_names = _map_layers(scope, is_se, {_layer_id(match) for match in matches})
        for match in matches:
            layer_name = layer_names.get(_layer_id(match))
            if layer_name:
                our_names[match.string] = f"{layer_name}/{match['weight']}"
    return our_names


def _layer_id(match: re.Match[str]) -> tuple[str, int]:
    """Returns a layer's type and number, such as ("conv2d", 1) for conv2d_1."""
    return match["layer_type"], int(match["number"] or 0)


def _map_layers(
    scope: str, is_se: bool, layer_ids: set[tuple[str, int]]
) -> dict[tuple[str, int], str]:
    """Returns our name for each layer of one scope.

    Upstream numbers the layers of each type in order, and we name them by their role.
    """
    layer_types = [layer_type for layer_type, _ in layer_ids]
    unassigned_names = _layer_names_by_type(scope, is_se, layer_types)
    layer_names = {}
    for layer_type, number in sorted(layer_ids):
        if unassigned_names.get(layer_type):
            layer_names[layer_type, number] = unassigned_names[layer_type].pop(0)
    return layer_names


def _layer_names_by_type(scope: str, is_se: bool, layer_types: list[str]) -> dict[str, list[str]]:
    """Returns our layer names in upstream's order. `layer_types` has an item for each layer."""
    if scope in ("stem", "head"):
        return {"conv2d": [scope], "batch_normalization": [f"{scope}_bn"], "dense": [CLASSIFIER]}
    block = scope.replace("blocks_", "block")
    if is_se:
        return {"conv2d": [f"{block}_se_reduce", f"{block}_se_expand"]}
    expand = [f"{block}_expand"] if layer_types.count("conv2d") > 1 else []
    depthwise = [f"{block}_depthwise"] if "depthwise_conv2d" in layer_types else []
    project = [f"{block}_project"]
    return {
        "conv2d": expand + project,
        "depthwise_conv2d": depthwise,
        "batch_normalization": [f"{name}_bn" for name in expand + depthwise + project],
    }


def _identify_architecture(weights: dict[str, np.ndarray], prefix: str) -> Overrides:
    """Returns the config keys of the EfficientNet whose blocks have the same output filters.

    No two of the models have the same filters in every block.
    """
    output_filters = {}
    for name, weight in weights.items():
        if name.endswith("_project/kernel"):
            output_filters[name] = weight.shape[-1]

    for model_name in architectures.FAMILIES["efficientnet"].models:
        for rounding_guard in (False, True):
            candidate = {"model.model_name": model_name, "model.rounding_guard": rounding_guard}
            config = overrides.apply(Config(), architectures.defaults(model_name), candidate)
            if _output_filters(config) == output_filters:
                return {
                    **candidate,
                    "model.normalization": config.model.normalization,
                    "eval.isize": config.eval.isize,
                    "data.preprocessing": config.preprocessing,
                }
    raise UserError(
        f"The checkpoint {prefix} does not match any known EfficientNet ({len(output_filters)} "
        "blocks found). Use one from the TPUEstimator trainer of google/automl or tensorflow/tpu, "
        "with variables such as efficientnetv2-s/stem/conv2d/kernel.",
        code="unsupported_architecture",
    )


def _output_filters(config: Config) -> dict[str, int]:
    """Returns each block's output filters, under the name of its projection kernel."""
    blocks = efficientnet.block_args(config.model)
    return {
        f"block{index}_project/kernel": block.output_filters for index, block in enumerate(blocks)
    }
