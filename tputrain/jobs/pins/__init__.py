"""The exact versions that a VM installs: one file for each kind of runtime.

`python -m constraints.vm` writes the files from `STACKS` and tputrain's own requirements.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple


class Stack(NamedTuple):
    """The Python version and the main packages of one kind of runtime."""

    python: str
    tensorflow: str
    others: tuple[str, ...] = ()
    libtpu: str | None = None  # The version that the packages need. None if the image has its own.

    @property
    def is_on_image(self) -> bool:
        """Whether the VM uses the Python and the TensorFlow that come with its image.

        A TensorFlow image must: a pod's other hosts run that same TensorFlow, and the `tensorflow`
        package from an index cannot drive a TPU.
        """
        return self.libtpu is None


# Later versions need protobuf 6 without declaring it, and these TensorFlows do not work with it.
_METADATA = ("tensorflow-metadata==1.17.3",)

STACKS = {
    # Ubuntu 22.04's Python 3.10 is too old for JAX and for Keras. Ubuntu 24.04 has 3.12.
    # The Colab and Kaggle notebook installs this too, and converts photos, so it needs pillow-heif.
    "jax": Stack(
        "3.12", "tensorflow-cpu==2.22.0", ("jax==0.10.2", "pillow-heif"), "libtpu==0.0.42.1"
    ),
    "tensorflow-tpu": Stack("3.10", "tensorflow-tpu==2.19.1", _METADATA, "libtpu==0.0.10"),
    "tpu-vm-tf-2.15": Stack("3.10", "tensorflow==2.15.1", _METADATA),
    "tpu-vm-tf-2.16": Stack("3.10", "tensorflow==2.16.1", _METADATA),
    "tpu-vm-tf-2.17": Stack("3.10", "tensorflow==2.17.1", _METADATA),
    "tpu-vm-tf-2.18": Stack("3.10", "tensorflow==2.18.0", _METADATA),
    "tpu-vm-tf-2.19": Stack("3.10", "tensorflow==2.19.1", _METADATA),
}


def path(name: str) -> Path:
    return Path(__file__).with_name(f"{name}.txt")


def read(name: str) -> list[str]:
    """Returns every package that the VM installs beside tputrain. It resolves no dependencies."""
    packages = path(name).read_text(encoding="utf-8").split()
    libtpu = STACKS[name].libtpu
    if libtpu:
        packages.append(libtpu)
    return packages
