"""What is known of a run's data, hardware and weights, in plain values, to fit a config to."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Facts:
    num_images: int  # In the training split.
    image_side: int
    class_names: tuple[str, ...]
    multi_label: bool = False
    device: str = "cpu"  # Or gpu, or tpu.
    replicas: int = 1
    num_eval_images: int = 0
    pixel_range: tuple[float, ...] | None = None
    kernel_rms: float = 0  # The median over the convolutions of the weights that it starts from.
    host_mb: int = 4096  # The memory of one host.
