"""The hardware that a plan can be made for."""

import functools
import itertools
import math
import re
from dataclasses import dataclass
from types import SimpleNamespace

import jax

from maxqwen.distributed.chips import CHIPS, Chip, chip_of, unknown_chip
from maxqwen.distributed.devices import device_bytes, host_bytes
from maxqwen.distributed.mesh import split_devices
from maxqwen.errors import UserError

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


@functools.cache  # A plan's search for settings that fit asks hundreds of times.
def check_split(target: Target, sampler_fraction: float, *, in_fours: bool = False) -> None:
    """Refuses a fraction that a run on this slice would refuse.

    A host has a square of four chips. A v5e or v6e of eight may be one host instead, unless `in_fours` is set.
    """
    if not sampler_fraction or target.chips not in _TOPOLOGIES.get(target.chip.name, ()):
        return
    sides = [*map(int, target.topology.split("x")), 1][:3]
    is_one_host = target.topology == "2x4" and not in_fours
    chips = [
        SimpleNamespace(platform="tpu", coords=(x, y, z), process_index=0 if is_one_host else (x // 2, y // 2, z))
        for x, y, z in itertools.product(*map(range, sides))
    ]
    split_devices(chips, sampler_fraction)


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
    chip = chip_of(device)
    if chip is None:
        size = host_bytes() // jax.local_device_count() if device.platform == "cpu" else device_bytes(device)
        if size == math.inf:
            raise UserError(f"this machine's {device.device_kind} does not report its memory; name a --target")
        chip = unknown_chip(device, size)
    return Target("this machine", chip, len(devices))


def sizes_of(chip: Chip) -> list[Target]:
    """The targets that are made of this chip, smallest first."""
    return [_target(chip, count) for count in _TOPOLOGIES.get(chip.name, _GPU_COUNTS) if chip.name in CHIPS]


def _target(chip: Chip, count: int) -> Target:
    # A v5p slice is named for its cores, of which a chip has two.
    return Target(f"{chip.name}-{2 * count if chip.name == 'v5p' else count}", chip, count)
