"""Where vLLM-TPU's worker and runner are changed: the mesh, the cache layout and the draw. All of it is private API."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, UInt32
from tpu_inference.core.runner_slot_mamba import RunnerSlotMambaSpec
from tpu_inference.layers.common.sharding import ShardingAxisName
from tpu_inference.models.common.model_loader import get_model
from tpu_inference.runner.tpu_runner import TPUModelRunner
from tpu_inference.utils import to_torch_dtype
from tpu_inference.worker.tpu_worker import TPUWorker
from vllm.config import set_current_vllm_config
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheSpec
from vllm.v1.outputs import ModelRunnerOutput

from maxqwen.config.architecture import GDN
from maxqwen.engine import Completion, Request
from maxqwen.engine.sampling import sample
from maxqwen.integrations.vllm.model import layer_name, setup_of
from maxqwen.model import Model


@dataclass
class Rollout:
    """One sample in progress: its request, its random key and what has been recorded so far."""

    request: Request
    completion: Completion
    seed: UInt32[np.ndarray, " 2"]
    experts: Int[np.ndarray, "tokens layers k"] | None


class Worker(TPUWorker):
    """vLLM-TPU's worker, with maxqwen's runner and with weights that come from the trainer."""

    def init_device(self) -> None:
        """Sets the devices up as vLLM does, and then replaces its runner."""
        super().init_device()
        self.model_runner = Runner(self.vllm_config, self.devices)

    def determine_available_memory(self) -> int:
        """The bytes that the slots need. vLLM would take all that is free, which the trainer has yet to use."""
        pages = setup_of(self.vllm_config).pages
        return pages * sum(spec.page_size_bytes for spec in self.get_kv_cache_spec().values())

    def set_weights(self, weights: Model | None) -> None:
        """Replaces the weights that the runner passes to the model. None frees them."""
        self.model_runner.state = nnx.State({} if weights is None else {"model": nnx.state(weights)})
        # Without this the runner goes on serving the old ones.
        self.refresh_model_state_leaves()


class Runner(TPUModelRunner):
    """vLLM-TPU's runner, on maxqwen's mesh, with its caches and its way of drawing tokens."""

    execute_model_state: Any

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.rollouts: dict[str, Rollout] = {}

    def _init_mesh(self) -> None:
        self.mesh = setup_of(self.vllm_config).mesh
        ShardingAxisName.override(**dict.fromkeys(("MODEL", "ATTN_HEAD", "KV_HEAD", "MLP_TENSOR"), "tensor"))

    def _init_inputs(self) -> None:
        super()._init_inputs()
        lengths = sorted(setup_of(self.vllm_config).step_tokens.values())
        self.num_tokens_paddings = lengths
        self.num_tokens_paddings_per_dp = lengths
        self.num_reqs_paddings = [self.max_num_reqs]
        self.num_reqs_paddings_per_dp = [self.max_num_reqs]
        self.attn_num_reqs_paddings = [self.max_num_reqs]
        self.attn_num_reqs_paddings_per_dp = [self.max_num_reqs]

    def load_model(self) -> None:
        """Builds the model's programs for text alone. vLLM's own version ends by dropping the trainer's programs."""
        with set_current_vllm_config(self.vllm_config):
            built = get_model(self.vllm_config, self.rng_key, self.mesh)
        self.model = built.model
        self.state = built.state
        self.state_leaves = built.state_leaves
        self.model_fn = built.model_fn
        self.compute_logits_fn = built.compute_logits_fn
        self.is_multimodal_model = False
        self.get_mrope_input_positions_fn = None

    def get_kv_cache_spec(self) -> dict[str, KVCacheSpec]:
        """Describes each layer's cache. Left to itself, vLLM gives every layer of a JAX model keys and values."""
        setup = setup_of(self.vllm_config)

        def spec(kind: str, cache: Any) -> KVCacheSpec:
            if kind == GDN:
                shapes, dtypes = zip(*((part.shape[1:], to_torch_dtype(part.dtype)) for part in cache), strict=True)
                return RunnerSlotMambaSpec(block_size=setup.max_length, shapes=shapes, dtypes=dtypes)
            heads = {"num_kv_heads": setup.kv_heads, "head_size": setup.head_size}
            return FullAttentionSpec(block_size=setup.page_size, dtype=to_torch_dtype(cache.dtype), **heads)

        specs = list(map(spec, setup.architecture.layer_types, setup.caches()))
        # The scheduler wants one page size. This is only its accounting: each array is allocated at its own size.
        largest = max(each.page_size_bytes for each in specs)
        return {layer_name(number): replace(each, page_size_padded=largest) for number, each in enumerate(specs)}

    def sample_tokens(self, grammar_output: None) -> ModelRunnerOutput:
        """Draws as the native engine does, and records log-probs and experts.

        vLLM-TPU's own sampler takes no seed for a request, gives log-probs either before the temperature or after
        top-k and top-p, and returns experts only with prefix caching.
        """
        state = self.execute_model_state
        self.execute_model_state = None
        batch = self.input_batch
        ids = batch.req_ids[: batch.num_reqs]
        rollouts = [self.rollouts[name] for name in ids]
        counts = [state.scheduler_output.num_scheduled_tokens[name] for name in ids]
        ends = batch.num_computed_tokens_cpu[: len(ids)] + counts
        with jax.set_mesh(self.mesh):
            drawn = _draw(state.logits, *_draw_inputs(rollouts, ends - 1, len(state.logits)))
        (tokens, logprobs), experts = jax.device_get((drawn, state.expert_indices))
        sampled: list[list[int]] = [[] for _ in ids]
        for row, (rollout, count, end, last) in enumerate(zip(rollouts, counts, ends, np.cumsum(counts), strict=True)):
            if rollout.experts is not None:
                rollout.experts[end - count : end] = experts[last - count : last]
            if end < (request := self.requests[ids[row]]).num_tokens:
                continue  # Part of its prompt is still unread.
            sampled[row].append(int(tokens[row]))
            rollout.completion.logprobs.append(float(logprobs[row]))
            request.output_token_ids += sampled[row]
            batch.token_ids_cpu[row, end] = tokens[row]
            batch.num_tokens[row] = end + 1
            batch.num_tokens_no_spec[row] = end + 1
        return ModelRunnerOutput(req_ids=ids, req_id_to_index=batch.req_id_to_index, sampled_token_ids=sampled)


def _draw_inputs(rollouts: list[Rollout], positions: np.ndarray, rows: int) -> tuple[np.ndarray, ...]:
    seeds = np.zeros((rows, 2), np.uint32)
    top_k = np.zeros(rows, np.int32)
    temperature, top_p = np.ones((2, rows), np.float32)
    for row, rollout in enumerate(rollouts):
        seeds[row] = rollout.seed
        sampling = rollout.request.sampling
        temperature[row] = sampling.temperature
        top_k[row] = sampling.top_k
        top_p[row] = sampling.top_p
    return seeds, np.pad(positions.astype(np.int32), (0, rows - len(positions))), temperature, top_k, top_p


@jax.jit(out_shardings=P())
def _draw(logits: Float[Array, "requests V"], seeds: Array, positions: Array, *options: Array) -> tuple[Array, Array]:
    return sample(logits, jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(seeds), positions), *options)
