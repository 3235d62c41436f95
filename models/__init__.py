"""Keras functional models, in the subset that Keras 2.15 and Keras 3 share."""

from typing import TYPE_CHECKING

from tpu_utils.lazy import import_on_first_use

if TYPE_CHECKING:
    from models.registry import build_model, model_names

__all__ = ["build_model", "model_names"]
import_on_first_use(__name__, build_model="registry", model_names="registry")
