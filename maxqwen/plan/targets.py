"""The hardware that a plan can be made for. Every figure is its vendor's published peak; none was measured."""

import math
import re
from dataclasses import dataclass

import jax

from maxqwen.distributed.compilation import GPU_MEMORY_FRACTION
from maxqwen.distributed.devices import GIB, device_bytes, host_bytes
from maxqwen.errors import UserError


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
        """The memory that jax takes in a run. A chip that is not in CHIPS has reported just that."""
        return self.hbm_bytes * (GPU_MEMORY_FRACTION if self.platform == "gpu" and self.name in CHIPS else 1)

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

# By number of chips.
_PLANES = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_BOXES = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8", 192: "4x4x12", 256: "4x8x8"}
_BOXES |= {384: "4x8x12", 512: "8x8x8", 1024: "8x8x16", 2048: "8x16x16", 4096: "16x16x16"}
_TOPOLOGIES = {"v5e": _PLANES, "v6e": _PLANES, "v5p": _BOXES}
_GPU_COUNTS = tuple(2**power for power in range(11))


@dataclass(frozen=True)
class Target:
    """A number of chips to plan for."""

    name: str
    chip: Chip
    chips: int

    @property
    def platform(self) -> str:
        """As jax names it."""
        return self.chip.platform

    @property
    def topology(self) -> str:
        """Of a TPU slice, such as 2x4x4."""
        return _TOPOLOGIES[self.chip.name][self.chips]


def parse_target(name: str) -> Target:
    """A TPU slice by its Cloud name (v5p-64, v6e-8, v5e-16 or v5litepod-16), or GPUs (h100, h200-8)."""
    match = re.fullmatch(r"([a-z0-9]+)(?:-([0-9]{1,6}))?", name.lower().replace("v5litepod", "v5e"))
    if not match or match[1] not in CHIPS:
        raise UserError(f"unknown target {name!r}. Name a chip ({', '.join(CHIPS)}) and a size, as in v5p-64 or h100-8")
    chip = CHIPS[match[1]]
    if chip.platform == "gpu" and (count := int(match[2] or 1)):
        return _target(chip, count)
    known = {target.name: target for target in sizes_of(chip)}
    if match[0] not in known:
        raise UserError(f"unknown target {name!r}. The sizes of {chip.name} are: {', '.join(known)}")
    return known[match[0]]


def local_target() -> Target:
    """The devices of this machine."""
    devices = jax.devices()
    device = devices[0]
    chip = next((CHIPS[name] for kind, name in _KINDS.items() if kind in device.device_kind), None)
    if chip is None:
        size = host_bytes() // jax.local_device_count() if device.platform == "cpu" else device_bytes(device)
        if size == math.inf:
            raise UserError(f"this machine's {device.device_kind} does not report its memory; name a --target")
        chip = Chip(device.device_kind, device.platform, int(size))
    return Target("this machine", chip, len(devices))


def sizes_of(chip: Chip) -> list[Target]:
    """The targets that are made of this chip, smallest first."""
    return [_target(chip, count) for count in _TOPOLOGIES.get(chip.name, _GPU_COUNTS) if chip.name in CHIPS]


def _target(chip: Chip, count: int) -> Target:
    # A v5p slice is named for its cores, of which a chip has two.
    return Target(f"{chip.name}-{2 * count if chip.name == 'v5p' else count}", chip, count)
