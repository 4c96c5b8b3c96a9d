"""Every use of `jax._src` in both packages. jax may change these in any release, so check them when it is upgraded.

All but the last are modules that `import jax` has loaded already.
"""

from types import ModuleType

from jax._src import cloud_tpu_init, clusters, distributed, xla_bridge
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.lib import _jax as jaxlib

__all__ = ["cloud_tpu_init", "clusters", "cudnn", "distributed", "jaxlib", "mosaic_gpu_primitives", "xla_bridge"]


def mosaic_gpu_primitives() -> ModuleType:
    """The primitives beneath Pallas's Mosaic GPU functions, which are slow to import and needed only on Hopper."""
    from jax._src.pallas.mosaic_gpu import primitives

    return primitives
