"""`tputrain benchmark`."""

import logging
import math

from tpu_utils import topologies
from tputrain.api.requests import Benchmark
from tputrain.api.results import InputCost
from tputrain.commands.common import settings

_log = logging.getLogger(__name__)
_LARGEST_BATCH = 128  # A pod's recipe would give the one CPU here its whole global batch.

_WHAT = {
    "cached": "Measured from the cache, which holds every image.",
    "mixed": "Measured with {:.1%} of the images from the cache, and the rest streamed.",
    "streamed": "Measured with every image streamed, as no cache holds any.",
}


def run(request: Benchmark) -> InputCost:
    topology = topologies.parse(request.tpu_type) if request.tpu_type else None
    choices = settings.choices(request)

    from tpu_utils.runtime import Device
    from tputrain.commands.common import image_folders
    from tputrain.data import throughput
    from training import description, planning

    device = Device.like(topology)
    with image_folders.for_a_look(choices) as choices:
        plan = planning.make(choices, device)
        _log.info("Measuring the input of this run:\n%s", description.describe(plan))
        batch_size = min(plan.config.train.batch_size // device.replicas, _LARGEST_BATCH)
        first, later, share = throughput.of_training(
            plan.config, plan.source, batch_size, request.seconds, device.hosts
        )
    return InputCost(
        **later._asdict(),
        mode={0.0: "streamed", 1.0: "cached"}.get(share, "mixed"),
        cached_share=share,
        first_epoch_cpu_ms_per_image=first.cpu_ms_per_image,
        image_size=plan.config.train_size,
        target_rate=request.target_rate,
        host_cores_needed=math.ceil(request.target_rate * later.cpu_ms_per_image / 1000),
    )


def describe(cost: InputCost) -> str:
    first = f" In the first epoch, it costs {cost.first_epoch_cpu_ms_per_image:.3g} ms."
    return (
        f"{_WHAT[str(cost.mode)].format(cost.cached_share)}\n"
        f"{cost.images_per_second:,.0f} images/s on this machine.\n"
        f"An image costs {cost.cpu_ms_per_image:.3g} ms of CPU, and sends "
        f"{cost.bytes_per_image:,.0f} bytes to the device.{first * (cost.mode != 'streamed')}\n"
        f"{cost.target_rate:,} images/s needs {cost.host_cores_needed} host core(s) like these."
    )
