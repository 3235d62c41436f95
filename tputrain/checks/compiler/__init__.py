"""Runs the real TPU compiler, libtpu, on a machine without a TPU.

The compiler is called through JAX, which needs a newer NumPy than TensorFlow 2.15 allows. So it has
its own Python environment (environment.py) and its own process (client.py starts worker.py).
"""
