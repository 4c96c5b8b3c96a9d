"""Both processes' memory while a model of some size goes across. `-s` shows the figures."""

import json
import shutil
from contextlib import closing
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

from maxqwen.chat import load_renderer
from maxqwen.config.architecture import read_architecture
from maxqwen.config.schema import RolloutConfig, SyncConfig
from maxqwen.engine import Capacity
from maxqwen.engine.remote.engine import RemoteEngine
from maxqwen.engine.remote.transfer import _THREADS
from maxqwen.model import Execution, Model
from maxqwen.storage.hub import resolve_model
from maxqwen.weights.export import export_model
from tests.models import mesh_of
from tests.serve.servers import LIMITS, MODEL, TOKEN, announced_url, process

MIB = 2**20
WIDE = {
    "model_type": "qwen3",
    "vocab_size": 8192,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "head_dim": 128,
}


def peak_growth(pids, work):
    def kilobytes(pid, name):
        return int(Path(f"/proc/{pid}/status").read_text().split(f"{name}:")[1].split()[0])

    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    before = [kilobytes(pid, "VmRSS") for pid in pids]
    work()
    return [1024 * (kilobytes(pid, "VmHWM") - start) for pid, start in zip(pids, before, strict=True)]


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's record of peak memory")
def test_a_transfer_needs_little_memory_beyond_the_servers_new_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("MAXQWEN_TOKEN", TOKEN)
    # Otherwise malloc may keep what the last update freed, and hide what this one takes.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(MIB))
    (source := tmp_path / "source").mkdir()
    (source / "config.json").write_text(json.dumps(WIDE))
    architecture, execution, words = (
        read_architecture(source / "config.json"),
        Execution("bfloat16"),
        resolve_model(MODEL),
    )
    zeros = jax.tree.map(lambda shape: jax.numpy.zeros(shape.shape, "bfloat16"), Model(architecture, execution))
    export_model(zeros, tmp_path / "model", resolve_model(source), words, None)
    rng, tokenizer, log = np.random.default_rng(0), load_renderer(words), tmp_path / "log"
    bits = rng.integers(2**14, size=2**24, dtype=np.uint16)

    with process(log, "serve", tmp_path / "model", "--dtype=bfloat16", "--slots=1", "--port=0", *LIMITS) as server:
        rollout = RolloutConfig(engine="remote", servers=(announced_url(server, log),))
        parts = architecture, execution, mesh_of(), Capacity(1, 8, 8, 8), tokenizer.stop_ids, tokenizer.decode
        for mode, loads in (("delta", 2), ("full", 1)):  # The first of all is full, and compiles.
            with closing(RemoteEngine(*parts, rollout, SyncConfig(mode=mode))) as engine:
                for version in range(loads):
                    bits = bits + (rng.random(bits.size) < 0.02)
                    weights = jax.tree.map(
                        lambda x, bits=bits: jax.device_put(
                            bits[: x.size].view("bfloat16").astype(x.dtype).reshape(x.shape), x.sharding
                        ).block_until_ready(),
                        engine.shapes,
                    )
                    here, there = peak_growth(["self", server.pid], partial(engine.load, weights, version))
                    metrics = engine.metrics()
            size = sum(weight.nbytes for weight in jax.tree.leaves(weights))
            print(
                f"{mode}: {metrics['sync/bytes'] / MIB:.1f} of {size / MIB:.0f} MiB in "
                f"{metrics['sync/transfer_seconds']:.2f} s; trainer +{here / MIB:.0f} MiB, "
                f"server +{(there - size) / MIB:.0f} MiB beyond the new weights"
            )
            assert metrics[f"sync/{mode}_transfers"] == 1 and size > 500 * MIB
            allowed = (64 + 20 * _THREADS) * MIB
            assert here < allowed and abs(there - size) < allowed
    shutil.rmtree(tmp_path / "model")
