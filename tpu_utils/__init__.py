"""Devices, TPU topologies, storage and checkpoint files. Importing this loads no TensorFlow."""

__all__: list[str] = []
