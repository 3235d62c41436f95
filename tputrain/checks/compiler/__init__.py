"""The real TPU compiler, libtpu, on a machine without a TPU.

It is reached through JAX, whose NumPy rules out TensorFlow 2.15. So it has an environment of its
own (environment.py), and runs in a process of its own (client.py starts worker.py).
"""
