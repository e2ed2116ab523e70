"""What the data sheets of GPUs promise. This does not import torch."""

import re

# For dense bf16 matmuls that accumulate in float32, by a part of the name that the driver gives the GPU.
PEAK_TFLOPS = {
    "B200": 2250,
    "H200": 989,
    "H200 NVL": 835,
    "H100": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "A100": 312,
    "L40S": 362,
    "RTX 4090": 165,
}


def sustained_tflops(device_name: str) -> float:
    """An H100 was measured at 720 TFLOPS. Other GPUs are taken to reach the same share of their peak.

    A GPU that is unknown is taken for an H100.
    """
    return round(720 * (peak_flops(device_name) / peak_flops("H100") or 1))


def peak_flops(device_name: str) -> float:
    """Returns the FLOPs a second of the GPU with this name, or 0 if the GPU is unknown, or only a slice of one."""
    matches = [name for name in PEAK_TFLOPS if re.search(rf"\b{name}\b", device_name)]
    # A laptop's GPU and a "D" model are slower than the GPU whose name they share.
    if not matches or re.search(r"\b(MIG|Laptop|D)\b", device_name):
        return 0
    return 1e12 * PEAK_TFLOPS[max(matches, key=len)]
