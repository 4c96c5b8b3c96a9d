"""Every use of `jax._src` in both packages. jax may change these in any release, so check them when it is upgraded.

The names that it passes on are modules that `import jax` has loaded already.
"""

import functools
from types import ModuleType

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
