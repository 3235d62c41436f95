"""Decides which heads a probe tries, and on how many images, for its fit and its estimates."""

from __future__ import annotations

from hparams import overrides
from tpu_utils.runtime import Device
from training.device_settings import on_device
from training.plan import Plan
from training.probe import heads, sampling


class Workload:
    """Its `config` is the plan's on the device, less `train.choose_pooling` if that is costly.

    `width` counts the pooled features.
    """

    def __init__(self, plan: Plan, device: Device, width: int) -> None:
        self._plan = plan
        self._device = device
        self._width = width
        self.config = on_device(plan.config, device)
        self.reason_to_skip_attention = heads.reason_to_skip_attention(
            self.config, device, width, plan.num_labelled
        )
        if self.reason_to_skip_attention:
            self.config = overrides.apply(self.config, {"train.choose_pooling": False})

    def memory(self, num_examples: int) -> int:
        return heads.memory(self.config, self._device, self._width, num_examples)

    @property
    def num_examples(self) -> int:
        """The most images that the probe is fitted to. Raises if too few fit in memory."""
        within_memory = sampling.max_examples_within_memory(self._plan, self.memory)
        return min(self._plan.num_labelled, within_memory)

    @property
    def attention_flops(self) -> int:
        """The work of fitting the attention head, or 0 if none is fitted."""
        if not self.config.probe_reads_patches:
            return 0
        return heads.attention_flops(self.config, self.num_examples)


def attention_flops(plan: Plan, device: Device) -> int:
    """Gives `Workload.attention_flops` to a caller that has built no model."""
    config = on_device(plan.config, device)
    if not config.probe_reads_patches:
        return 0
    width = heads.feature_sizes(config.model, config.eval.isize).width
    return Workload(plan, device, width).attention_flops
