"""Assigns published weights to a model's variables."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from hparams.errors import UserError


def assign(variables: dict[str, tf.Variable], weights: dict[str, np.ndarray]) -> None:
    """Any difference in names or shapes is an error, and nothing is then assigned."""
    model_shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
    weight_shapes = {name: weight.shape for name, weight in weights.items()}
    all_names = list(model_shapes | weight_shapes)
    mismatched = [name for name in all_names if model_shapes.get(name) != weight_shapes.get(name)]
    if mismatched:
        first = mismatched[0]
        raise UserError(
            f"The weights of --init_from do not fit the model: {len(mismatched)} variable(s) "
            f"differ. {first} is {weight_shapes.get(first, 'absent')} in the weights and "
            f"{model_shapes.get(first, 'absent')} in the model. Remove the model.* overrides that "
            "change the architecture, or use other weights.",
            code="weights_do_not_fit",
        )
    for name, variable in variables.items():
        variable.assign(weights[name])
