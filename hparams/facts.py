"""What is known of a run's data and hardware, in plain values, for a config to be fitted to."""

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
