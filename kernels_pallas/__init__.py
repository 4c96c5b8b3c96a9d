"""Accelerator kernels: arrays in, arrays out. Only `gated_delta_rule` is public."""

from kernels_pallas.gdn import gated_delta_rule

__all__ = ["gated_delta_rule"]
