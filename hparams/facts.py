"""The facts about a run's data, hardware and initial weights that its config depends on."""

from dataclasses import dataclass
from typing import NamedTuple


class MirrorLoss(NamedTuple):
    """How often a nearest neighbour has an image's class, in the classes that mirroring changes."""

    accuracy: float
    mirrored_accuracy: float


@dataclass(frozen=True)
class Facts:
    num_images: int  # In the training split.
    image_side: int  # The typical size of an image, in pixels.
    class_names: tuple[str, ...]
    multi_label: bool = False
    device: str = "cpu"  # "cpu", "gpu" or "tpu".
    replicas: int = 1
    supports_channels_first: bool = False
    supports_full_float32: bool = True
    num_eval_images: int = 0
    pixel_range: tuple[float, ...] | None = None  # Black and white, for images of over 8 bits.
    bands: tuple[int, ...] | None = None  # Those that `convert` took from each image.
    kernel_rms: float = 0  # The median root mean square of the pretrained convolution kernels.
    host_mb: int = 4096  # The memory of one host, in MiB.
    elongation: float = 1  # The median of an image's longer side over its shorter side.
    orientation: str | None = None  # "landscape" or "portrait", if nearly all images are that.
    mirror_loss: MirrorLoss | None = None  # Set if mirroring an image clearly changes its class.
