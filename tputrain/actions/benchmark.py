import logging
import math

from tpu_utils import topologies
from tputrain.actions import settings
from tputrain.api.requests import Benchmark
from tputrain.api.results import InputCost

_log = logging.getLogger(__name__)
_LARGEST_BATCH = 128  # A pod's recipe would give the one CPU here its whole global batch.


def run(request: Benchmark) -> InputCost:
    topology = topologies.parse(request.tpu_type) if request.tpu_type else None
    choices = settings.choices(request)

    from tpu_utils.runtime import Device
    from tputrain.actions import photos
    from tputrain.data import throughput
    from training import description, planning

    device = Device.like(topology)
    with photos.for_a_look(choices) as choices:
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
