"""The exact versions that a VM installs: a file for each kind of runtime.

`python -m constraints.vm` writes the files from `STACKS` and tputrain's own requirements.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple


class Stack(NamedTuple):
    python: str
    tensorflow: str
    others: tuple[str, ...] = ()
    libtpu: str | None = None  # The one that the others ask for. None: the image brings its own.

    @property
    def is_on_image(self) -> bool:
        """Whether Python and TensorFlow are the image's. A pod's other hosts serve that very
        TensorFlow, and `tensorflow` from an index cannot drive a TPU."""
        return self.libtpu is None


# Later ones need protobuf 6, which these TensorFlows refuse, and do not declare it.
_METADATA = ("tensorflow-metadata==1.17.3",)

STACKS = {
    # Ubuntu 22.04's Python 3.10 is too old for JAX and for Keras. 3.12 is Ubuntu 24.04's.
    # The Colab and Kaggle notebook installs this too, and converts photos, so it needs pillow-heif.
    "jax": Stack(
        "3.12", "tensorflow-cpu==2.22.0", ("jax==0.10.2", "pillow-heif"), "libtpu==0.0.42.1"
    ),
    "tensorflow-tpu": Stack("3.10", "tensorflow-tpu==2.19.1", _METADATA, "libtpu==0.0.10"),
    **{
        f"tpu-vm-tf-{version.rpartition('.')[0]}": Stack(
            "3.10", f"tensorflow=={version}", _METADATA
        )
        for version in ("2.15.1", "2.16.1", "2.17.1", "2.18.0", "2.19.1")
    },
}


def path(name: str) -> Path:
    return Path(__file__).with_name(f"{name}.txt")


def read(name: str) -> list[str]:
    """All that the VM installs beside tputrain, which it does without resolving anything."""
    libtpu = STACKS[name].libtpu
    return path(name).read_text(encoding="utf-8").split() + ([libtpu] if libtpu else [])
