"""The whole engine on each accelerator's kernels, interpreted or on the device, against plain XLA with no cache."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from benchmarks.engines import logprob_error
from maxqwen.config.architecture import ATTENTION, GDN, read_architecture
from maxqwen.engine import Capacity, Request, Sampling, generate
from maxqwen.engine.native import NativeEngine
from maxqwen.model import Execution
from maxqwen.weights.random import random_weights
from tests.kernels.backends import on_gpu, on_tpu, slow
from tests.models import GOLDENS, mesh_of

pytestmark = pytest.mark.usefixtures("hopper_interpreter")


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("backend", [slow("gpu"), slow("tpu"), on_gpu("auto", id="card"), on_tpu("auto", id="chip")])
def test_groups_and_later_turns(backend, drafts):
    dense = read_architecture(GOLDENS / "dense/config.json")
    gdn = replace(dense.gdn, key_heads=1, value_heads=2, key_size=128, value_size=128)
    attention = replace(dense.attention, heads=2, kv_heads=1, head_size=128)
    architecture = replace(dense, layer_types=(GDN, ATTENTION), gdn=gdn, attention=attention)
    architecture = replace(architecture, hidden_size=128, mlp_width=128)  # for Hopper's linear layers
    execution, capacity = Execution("bfloat16", backend, mtp=drafts > 0), Capacity(2, 150, 6, 128, 2, drafts)
    engine = NativeEngine(architecture, execution, mesh_of(), capacity, (), str)
    weights = random_weights(engine.shapes, seed=0)
    engine.load(jax.tree.map(lambda x: 4 * x if x.ndim > 1 else x, weights), 0)  # so that the context matters
    first = Request(0, np.random.default_rng(0).integers(96, size=125).tolist(), 2, Sampling(6), (0,), resumable=True)
    [group] = generate(engine, [first])
    second = replace(first, prompt=first.prompt + group[1].tokens + [3, 4, 5], samples=1, oldest_version=0)
    [[later]] = generate(engine, [second])
    assert engine.metrics()["rollout/prefill_tokens"] == 124 + 3
    pairs = [(first.prompt, group[0]), (first.prompt, group[1]), (second.prompt, later)]
    errors = [logprob_error(engine, *pair) for pair in pairs]
    with_another_past = logprob_error(engine, second.prompt[-9::-1] + second.prompt[-8:], later)
    assert max(errors) < 0.02 and 4 * max(errors) < with_another_past
