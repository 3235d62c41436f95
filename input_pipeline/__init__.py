"""From files to batches: sources, conversion, decoding, augmentation and the hosts' input."""

from typing import TYPE_CHECKING

from tpu_utils.lazy import import_on_first_use

if TYPE_CHECKING:
    from input_pipeline.input_fn import input_fn
    from input_pipeline.receiver import serving_input_receiver_fn

__all__ = ["input_fn", "serving_input_receiver_fn"]
import_on_first_use(__name__, input_fn="input_fn", serving_input_receiver_fn="receiver")
