"""One training step and one evaluation step, and the engines that drive them."""

from typing import TYPE_CHECKING

from tpu_utils.lazy import import_on_first_use

if TYPE_CHECKING:
    from training.model_fn import model_fn

__all__ = ["model_fn"]
import_on_first_use(__name__, model_fn="model_fn")
