"""The tiny checkpoints in goldens/, which peers/transformers_reference.py saved, and ways to load them."""

from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import load_file

from maxqwen.config.architecture import read_architecture
from maxqwen.config.schema import MeshConfig
from maxqwen.data.batch import Sample
from maxqwen.distributed.mesh import TRAINER_RULES, build_mesh
from maxqwen.layers.weight import named_weights, place
from maxqwen.model import Execution, Model
from maxqwen.storage.hub import resolve_model
from maxqwen.weights.load import read_weights
from maxqwen.weights.shards import Shards

GOLDENS = Path(__file__).parent / "goldens"
MODELS = ["dense", "moe", "dense_vision", "moe_vision", "qwen3", "llama"]
VOCAB = 96


def golden(name, root=GOLDENS):
    return load_file(root / name / "golden.safetensors")


def mesh_of(first_device=0, **axes):
    config = MeshConfig(**{"fsdp": 1} | axes)
    return build_mesh(config, jax.devices()[first_device:][: int(np.prod(list(axes.values())))])


def shapes_of(name, mesh=None, root=GOLDENS, **execution):
    model = Model(read_architecture(root / name / "config.json"), Execution(**execution))
    return place(model, mesh or mesh_of(), TRAINER_RULES)


def load(name, mesh=None, root=GOLDENS, **execution):
    return read_weights(shapes_of(name, mesh, root, **execution), Shards(resolve_model(root / name)))


def error(got, want):
    """The largest difference, relative to the largest value."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    return np.abs(got - want).max() / np.abs(want).max()


def assert_weights_close(got, want, tolerance=1e-4):
    got, want = named_weights(got), named_weights(want)
    assert got.keys() == want.keys()
    errors = {name: error(got[name], want[name]) for name in want}
    assert {name: value for name, value in errors.items() if not value < tolerance} == {}


def random_groups(prompt_lengths, completion_lengths, seed=0):
    """A group for each prompt length, each with a sample for each completion length."""
    rng = np.random.default_rng(seed)

    def sample(prompt, length):
        tokens = np.concatenate([prompt, rng.integers(VOCAB, size=length)])
        sampled = np.arange(len(tokens)) >= len(prompt)
        # Advantages of one sign: with both, A_log's gradient cancels so far that one ulp in the weights moves it 3e-4.
        signals = {
            "sampler_logprobs": sampled * -5.0,
            "advantages": sampled * abs(rng.normal()),
            "versions": sampled - 1,
        }
        return Sample(tokens, sampled / length, signals)

    prompts = [rng.integers(VOCAB, size=length) for length in prompt_lengths]
    return [[sample(prompt, length) for length in completion_lengths] for prompt in prompts]
