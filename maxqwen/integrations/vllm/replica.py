"""One vLLM engine core in this process, on the devices that hold one copy of the weights."""

import json
import tempfile
from pathlib import Path

import jax
import numpy as np
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models.registry import ModelRegistry
from vllm.plugins import load_general_plugins
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import FinishReason
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.request import Request as VllmRequest

from maxqwen.engine import Completion, Request
from maxqwen.engine.checksums import Checksummer, Checksums
from maxqwen.engine.sequence import Decode, end_of_stop_string, sample_seed
from maxqwen.errors import RunError, UserError
from maxqwen.integrations.vllm.model import ARCHITECTURE
from maxqwen.integrations.vllm.runner import Rollout, Worker
from maxqwen.integrations.vllm.setup import Setup
from maxqwen.layers.weight import named_weights
from maxqwen.model import Model


def check_plugin() -> None:
    """Loads vLLM's plug-ins, and raises UserError if maxqwen's is not among them."""
    load_general_plugins()
    if ARCHITECTURE not in ModelRegistry.get_supported_archs():
        raise UserError(
            "vLLM did not load maxqwen's plug-in. If VLLM_PLUGINS is set, add maxqwen to it; "
            "otherwise, in a clone of maxqwen: pip install '.[vllm]'"
        )


def vllm_config(setup: Setup) -> VllmConfig:
    """vLLM's config for one replica, which loads no weights and no tokenizer."""
    architecture = setup.architecture
    devices = [device.id for device in setup.mesh.devices.flat]
    # vLLM reads sizes from a config.json. With no weights and no tokenizer to load, any plain type will do.
    description = {
        "model_type": "qwen3",
        "architectures": [ARCHITECTURE],
        "vocab_size": architecture.vocab_size,
        "hidden_size": architecture.hidden_size,
        "num_hidden_layers": len(architecture.layer_types),
        "num_attention_heads": architecture.attention.heads,
        "num_key_value_heads": architecture.attention.kv_heads,
        "head_dim": architecture.attention.head_size,
        "max_position_embeddings": setup.max_length,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(description))
        config = EngineArgs(
            model=folder,
            skip_tokenizer_init=True,
            load_format="dummy",
            dtype=setup.execution.dtype,
            tensor_parallel_size=len(devices),
            distributed_executor_backend="uni",
            additional_config={"sharding": {"sharding_strategy": {"device_indexes": devices}}},
            max_model_len=setup.max_length,
            max_num_seqs=setup.capacity.slots,
            max_num_batched_tokens=max(setup.step_tokens.values()),
            enable_chunked_prefill=True,
            long_prefill_token_threshold=setup.chunk,
            block_size=setup.page_size,
            num_gpu_blocks_override=setup.pages,
            enable_prefix_caching=False,
            async_scheduling=False,  # It gave wrong tokens just after a change of weights.
            enforce_eager=True,  # Only skips compiling at start, when there are no weights yet.
        ).create_engine_config()
    # Afterwards, because the platform sets its own worker and the config hashes what it is given.
    config.parallel_config.worker_cls = f"{Worker.__module__}.{Worker.__name__}"
    config.additional_config["maxqwen"] = setup
    return config


class Replica:
    """One engine core, with the completions that it has in progress. It starts without weights."""

    def __init__(self, setup: Setup, stop_ids: tuple[int, ...], decode: Decode) -> None:
        self._setup = setup
        self._stop_ids = stop_ids
        self._decode = decode
        config = vllm_config(setup)
        self.core = EngineCore(config, Executor.get_class(config), log_stats=False)
        self.worker: Worker = self.core.model_executor.driver_worker.worker
        self.rollouts = self.worker.model_runner.rollouts
        self._checksummer = Checksummer(lambda state: named_weights(state["model"]))
        self._added = 0
        self._loaded = True
        self.unload()

    def unload(self) -> None:
        """Frees the caches with the weights, so nothing that those computed outlives them."""
        if not self._loaded:
            return
        self.worker.start_weight_update()
        self.worker.set_weights(None)
        self._loaded = False

    def load(self, weights: Model) -> None:
        """Gives the worker these weights, and allocates empty caches."""
        self.worker.set_weights(weights)
        self.worker.finish_weight_update()
        self._loaded = True

    def checksums(self) -> list[Checksums]:
        """The checksums of the leaves that the runner passes to the model, which it keeps apart from its state."""
        runner = self.worker.model_runner
        return self._checksummer(jax.tree.unflatten(jax.tree.structure(runner.state), runner.state_leaves))

    def add(self, request: Request, index: int, version: int) -> None:
        """Submits one sample of a request to vLLM's scheduler."""
        name = str(self._added)
        self._added = self._added + 1
        architecture = self._setup.architecture
        limit = request.sampling.max_new_tokens
        experts = None
        if moe := architecture.moe:
            experts = np.zeros((len(request.prompt) + limit, len(architecture.layer_types), moe.top_k), np.int16)
        seed = sample_seed(request, index)
        self.rollouts[name] = Rollout(request, Completion(request.id, index, version), seed, experts)
        ending = SamplingParams(max_tokens=limit, stop_token_ids=list(self._stop_ids), detokenize=False)
        self.core.add_request(VllmRequest(name, [int(token) for token in request.prompt], ending, None))

    def step(self) -> list[Completion]:
        """Runs one step of vLLM, and returns the completions that finished in it."""
        finished = []
        for output in (output for client in self.core.step()[0].values() for output in client.outputs):
            rollout = self.rollouts[output.request_id]
            request = rollout.request
            completion = rollout.completion
            reason = output.finish_reason
            if reason not in (None, FinishReason.STOP, FinishReason.LENGTH):
                raise RunError(f"vLLM gave up on request {request.id}: {reason}")
            checked = len(completion.tokens)
            completion.tokens += output.new_token_ids
            if end_of_stop_string(completion.tokens, checked, request, self._decode):
                self.core.abort_requests([output.request_id])
            elif reason is None:
                continue
            else:
                completion.truncated = reason == FinishReason.LENGTH
            if rollout.experts is not None:
                completion.experts.append(rollout.experts[: len(request.prompt) + len(completion.tokens) - 1])
            finished.append(self.rollouts.pop(output.request_id).completion)
        return finished
