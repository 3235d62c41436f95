"""The engines, which run the training and evaluation steps on a device."""

from input_pipeline.source import Source
from tpu_utils.runtime import Device
from training.engines.base import Engine


def for_device(device: Device, source: Source) -> Engine:
    """Builds the device's engine. Only that one is imported: the others may not be installed."""
    if device.engine == "estimator":
        from training.engines.estimator_engine import EstimatorEngine

        return EstimatorEngine(device, source)
    if device.engine == "jax":
        from training.engines.jax_engine import JaxEngine

        return JaxEngine(device, source)
    from training.engines.strategy_engine import StrategyEngine

    return StrategyEngine(device, source)
