"""Every use of `jax._src` in both packages. jax may change these in any release, so check them when it is upgraded.

The names that it passes on are modules that `import jax` has loaded already.
"""

import functools
import os
from types import ModuleType
from typing import Any

from jax._src import cloud_tpu_init, clusters, distributed, xla_bridge
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.lib import _jax as jaxlib

__all__ = ["cloud_tpu_init", "clusters", "cudnn", "distributed", "jaxlib", "xla_bridge"]


def mosaic_gpu_primitives() -> ModuleType:
    """The primitives beneath Pallas's Mosaic GPU functions, which are slow to import and needed only on Hopper."""
    from jax._src.pallas.mosaic_gpu import primitives

    return primitives


def ask_ptxas_once() -> None:
    """Mosaic GPU runs ptxas to learn its version for each mask that it lowers, which adds seconds to every start."""
    from jax.experimental.mosaic.gpu.fragmented_array import mgpu_lib

    if mgpu_lib:  # It comes with the CUDA plug-in.
        extension = mgpu_lib._mosaic_gpu_ext
        extension._get_ptxas_isa_version = functools.cache(extension._get_ptxas_isa_version)


def leave_kernels_unnumbered() -> None:
    """Mosaic GPU numbers kernels as it lowers them, so a program's key in the cache would depend on those before it.

    The number only keeps the names of dumped files apart, so it stays if the user asks for those.
    """
    from jax.experimental.mosaic.gpu import dialect

    dump_options = dialect.get_or_set_dump_options

    def without_number(module: Any) -> Any:
        attributes = module.operation.attributes
        attributes["mosaic_gpu.dump_basename"] = attributes["sym_name"]
        return dump_options(module)

    if "MOSAIC_GPU_DUMP_TO" not in os.environ:
        dialect.get_or_set_dump_options = without_number
