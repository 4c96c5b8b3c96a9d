"""The device that the code being traced is meant for."""

import os
from dataclasses import dataclass

import jax

_HOPPER_NAMES = ("H100", "H200", "H800", "H20", "GH200")
_BLACKWELL_NAMES = ("B100", "B200", "B300", "Blackwell")


@dataclass(frozen=True)
class Target:
    """The kind of device for which code is traced."""

    platform: str  # "cpu", "gpu" or "tpu"
    device_kind: str

    @property
    def is_hopper(self) -> bool:
        """Whether it is an NVIDIA Hopper GPU, which the Pallas GPU kernels need.

        With MAXQWEN_NO_HOPPER=1, a Hopper GPU runs the code that other GPUs get.
        """
        if os.environ.get("MAXQWEN_NO_HOPPER") == "1":
            return False
        return self.platform == "gpu" and any(name in self.device_kind for name in _HOPPER_NAMES)

    @property
    def is_blackwell(self) -> bool:
        """Whether it is an NVIDIA Blackwell GPU, which has units for MXFP8."""
        return self.platform == "gpu" and any(name in self.device_kind for name in _BLACKWELL_NAMES)


def current_target() -> Target:
    """The ambient mesh's device, so that a CPU host can compile for an accelerator; else the default device."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
    return Target("gpu" if device.platform == "cuda" else device.platform, device.device_kind)
