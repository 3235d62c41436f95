"""Runs a command with several steps to a call of the JAX engine, as on a TPU: looping.py WORD..."""

import main
from training.engines import jax_engine

if __name__ == "__main__":
    jax_engine.MULTI_STEP_DEVICES.add("cpu")
    main.run()
