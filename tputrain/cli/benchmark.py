from tputrain.api.results import InputCost

_WHAT = {
    "cached": "Measured from the cache, which holds every image.",
    "mixed": "Measured with {:.1%} of the images from the cache, and the rest streamed.",
    "streamed": "Measured with every image streamed, as no cache holds any.",
}


def describe(cost: InputCost) -> str:
    first = f" In the first epoch, it costs {cost.first_epoch_cpu_ms_per_image:.3g} ms."
    return (
        f"{_WHAT[str(cost.mode)].format(cost.cached_share)}\n"
        f"{cost.images_per_second:,.0f} images/s on this machine.\n"
        f"An image costs {cost.cpu_ms_per_image:.3g} ms of CPU, and sends "
        f"{cost.bytes_per_image:,.0f} bytes to the device.{first * (cost.mode != 'streamed')}\n"
        f"{cost.target_rate:,} images/s needs {cost.host_cores_needed} host core(s) like these."
    )
