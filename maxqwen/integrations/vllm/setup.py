"""What one replica of the sampler is, and the sizes that follow from it."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tpu_inference.kernels.ragged_paged_attention.v3.kernel import get_kv_cache_shape

from kernels_pallas.arrays import round_up
from maxqwen.config.architecture import GDN, Architecture
from maxqwen.engine import Capacity
from maxqwen.engine.native import sampler_shapes
from maxqwen.engine.sizes import PAGE_SIZE, prefill_rows
from maxqwen.layers.cache import GDN_SPECS
from maxqwen.model import Execution, Model

_FEWEST_ROWS = 8  # the runner pads every batch to at least this many requests
_TOKEN_MULTIPLE = 16
_LANES = 128


@dataclass(frozen=True)
class Setup:
    """The model, devices and capacity of one replica."""

    architecture: Architecture
    execution: Execution
    mesh: Mesh
    capacity: Capacity

    @property
    def shapes(self) -> Model:
        """The shapes of the weights on this replica's mesh."""
        return sampler_shapes(self.architecture, self.execution, self.mesh)

    @property
    def rows(self) -> int:
        """The number of requests to which every step is padded."""
        return max(self.capacity.slots, _FEWEST_ROWS)

    @property
    def chunk(self) -> int:
        """The most tokens of one prompt that a recurrent layer reads at once."""
        return min(self.capacity.prefill_chunk, self.capacity.max_prompt_tokens)

    @property
    def step_tokens(self) -> dict[str, int]:
        """The two lengths to which a step's tokens are padded, so that there are only two programs."""
        decode = round_up(self.rows, _TOKEN_MULTIPLE)
        prompts = prefill_rows(self.capacity.slots, 1) * self.chunk
        return {"decode": decode, "prefill": decode + round_up(prompts, _TOKEN_MULTIPLE)}

    @property
    def max_length(self) -> int:
        """The most tokens that one sequence can hold."""
        return round_up(self.capacity.max_prompt_tokens + self.capacity.max_new_tokens, PAGE_SIZE)

    @property
    def page_size(self) -> int:
        """The tokens in a page. It grows with the length, since the kernel holds the page table in scalar memory."""
        return next((size for size in (16, 32, 64) if self.max_length <= 16 * size), 128)

    @property
    def pages(self) -> int:
        """The number of pages, which is enough for every slot at full length, so that nothing is preempted."""
        # vLLM leaves page 0 and slot 0 unused, and its check at start counts up to a page for each recurrent layer.
        spare = 1 + self.architecture.layer_types.count(GDN)
        return self.capacity.slots * self.max_length // self.page_size + spare

    @property
    def kv_heads(self) -> int:
        """The number of cached key heads, repeated until each tensor shard has one."""
        return max(self.architecture.attention.kv_heads, self.mesh.shape["tensor"])

    @property
    def head_size(self) -> int:
        """The size of a cached head, padded to the TPU's lanes."""
        return round_up(self.architecture.attention.head_size, _LANES)

    def caches(self) -> list[Any]:
        """The shapes that vLLM allocates: pages for an attention layer, a tail and a state for a GDN layer."""
        gdn = self.architecture.gdn
        dtype = jnp.dtype(self.execution.dtype)
        shards = self.mesh.shape["tensor"]

        def layer(kind: str) -> Any:
            if gdn and kind == GDN:
                tail = (self.rows + 1, gdn.conv_taps - 1, gdn.conv_channels)
                state = (self.rows + 1, gdn.value_heads, gdn.key_size, gdn.value_size)
                return self.shaped(tail, dtype, GDN_SPECS.conv_tail), self.shaped(state, jnp.float32, GDN_SPECS.state)
            shape = list(get_kv_cache_shape(self.pages, self.page_size, self.kv_heads // shards, self.head_size, dtype))
            shape[2] *= shards
            return self.shaped(tuple(shape), dtype, P(None, None, "tensor"))

        return [layer(kind) for kind in self.architecture.layer_types]

    def shaped(self, shape: tuple[int, ...], dtype: Any = jnp.int32, spec: Any = P()) -> jax.ShapeDtypeStruct:  # noqa: B008
        """The shape of an array on this replica's mesh, which is replicated unless `spec` splits it."""
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, spec))
