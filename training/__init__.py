"""One training step and one evaluation step, and the engines that drive them."""

from typing import Any

__all__ = ["model_fn"]


def model_fn(features: dict, labels: Any, mode: str, params: dict[str, Any]) -> Any:
    """The `model_fn` for a `TPUEstimator` of your own. `params["config"]` is the config."""
    # Imported here, so that the package's other modules can be used without TensorFlow.
    from training.engines import model_fn as implementation

    return implementation.model_fn(features, labels, mode, params)
