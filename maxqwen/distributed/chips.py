"""The accelerators that are known by name. Their figures are their vendors' published peaks, and were not measured."""

from dataclasses import dataclass
from typing import Any

from maxqwen.distributed.compilation import GPU_MEMORY_FRACTION

GIB = 2**30
_OUT_OF_REACH = 1.2 * GIB  # of a GPU's published memory: an H200 offers jax 139.8 of its 141


@dataclass(frozen=True)
class Chip:
    """One kind of accelerator, with its published peaks."""

    name: str
    platform: str
    hbm_bytes: int
    # The peaks are 0 for a device that is not in CHIPS.
    flops: float = 0  # a second, dense bf16
    hbm_bandwidth: float = 0  # bytes a second
    link_bandwidth: float = 0  # bytes a second into the chip, over all its ICI links or NVLink

    @property
    def jax_bytes(self) -> float:
        """The memory that jax takes in a run."""
        return (self.hbm_bytes - _OUT_OF_REACH) * GPU_MEMORY_FRACTION if self.platform == "gpu" else self.hbm_bytes

    @property
    def has_kernels(self) -> bool:
        """Whether the Pallas kernels run on it."""
        return self.platform == "tpu" or self.name in ("h100", "h200")


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v5e", "tpu", 16 * GIB, 197e12, 819e9, 200e9),
        Chip("v5p", "tpu", 95 * GIB, 459e12, 2765e9, 600e9),
        Chip("v6e", "tpu", 32 * GIB, 918e12, 1640e9, 400e9),
        Chip("h100", "gpu", 80 * GIB, 989e12, 3350e9, 450e9),
        Chip("h200", "gpu", 141 * GIB, 989e12, 4800e9, 450e9),
        Chip("b200", "gpu", 180 * GIB, 2250e12, 8000e9, 900e9),
    )
}
# How jax names them. The first that a device's kind contains counts.
_KINDS = {"v5 lite": "v5e", "v5e": "v5e", "v6": "v6e", "v5": "v5p", " H100": "h100", " H200": "h200", " B200": "b200"}


def chip_of(device: Any) -> Chip | None:
    """The kind of chip that one of jax's devices is, if it is in CHIPS."""
    return next((CHIPS[name] for kind, name in _KINDS.items() if kind in device.device_kind), None)


def unknown_chip(device: Any, jax_bytes: float) -> Chip:
    """The chip of a device that is not in CHIPS, from the memory that jax has on it."""
    whole = jax_bytes / GPU_MEMORY_FRACTION + _OUT_OF_REACH if device.platform == "gpu" else jax_bytes
    return Chip(device.device_kind, device.platform, int(whole))
