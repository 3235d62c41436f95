from tputrain.api.results import InputCost


def describe(cost: InputCost) -> str:
    return (
        f"{cost.images_per_second:,.0f} images/s on this machine.\n"
        f"An image costs {cost.cpu_ms_per_image:.3g} ms of CPU, and sends "
        f"{cost.bytes_per_image:,.0f} bytes to the device.\n"
        f"{cost.target_rate:,} images/s needs {cost.host_cores_needed} host core(s) like these."
    )
