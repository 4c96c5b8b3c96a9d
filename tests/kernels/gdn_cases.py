"""Hard inputs for the gated delta rule, and a float64 oracle that shares no code with the kernels.

`assert_matches(make_case(name), backend)` checks the outputs and every gradient. Most cases have one shape, so that
a backend compiles once for all of them.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np

from kernels_pallas.gdn import gated_delta_rule, normalized_delta_rule

INPUTS = ("q", "k", "v", "g", "beta", "state")
RESULTS = ("output", "final_state", *(f"d_{name}" for name in INPUTS))
TOLERANCE = {"float32": 2e-5, "bfloat16": 2e-2}
LENGTH = 256


@dataclass(frozen=True)
class Case:
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    g: np.ndarray
    beta: np.ndarray
    state: np.ndarray | None
    segment_ids: np.ndarray | None
    d_output: np.ndarray
    d_final_state: np.ndarray
    normalize: bool = False

    @property
    def inputs(self):
        return tuple(getattr(self, name) for name in INPUTS)

    @cached_property
    def expected(self):
        return _normalizing_oracle(self) if self.normalize else oracle(self)


def random_case(dtype="float32", *, batch=2, length=LENGTH, key_heads=1, ratio=2, key_size=128, value_size=128):
    """Unit keys, scaled queries, per-token decays of 0.9-0.9999, a random initial state, and one segment a row."""
    rng = np.random.default_rng(0)
    tokens, heads = (batch, length), key_heads * ratio
    q, k = (_unit(rng.normal(size=(*tokens, key_heads, key_size))) for _ in "qk")
    v, d_output = rng.normal(size=(2, *tokens, heads, value_size)).astype(jnp.dtype(dtype))
    state, d_final_state = rng.normal(size=(2, batch, heads, key_size, value_size)).astype(np.float32) / key_size**0.5
    return Case(
        q=(q / key_size**0.5).astype(v.dtype),
        k=k.astype(v.dtype),
        v=v,
        g=-(10 ** rng.uniform(-4, -1, (*tokens, heads))).astype(np.float32),
        beta=rng.random((*tokens, heads), np.float32),
        state=state,
        segment_ids=np.ones(tokens, np.int32),
        d_output=d_output,
        d_final_state=d_final_state / key_size**0.5,  # As strong as the outputs' gradient, which passes through q.
    )


def _unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def _decay(*choices):
    return lambda case: replace(case, g=np.random.default_rng(1).choice(np.float32(choices), case.g.shape))


def _strong_then_slow(case):
    """Differences of one FP32 running sum lose the slow decays after the strong ones."""
    strong = (np.arange(case.g.shape[1]) % 64 < 40)[:, None]
    return replace(case, g=np.broadcast_to(np.where(strong, -30, -1e-3), case.g.shape).astype(np.float32))


def _repeated_key(noise):
    def edit(case):
        k = _unit(case.k[:, :1].astype(np.float64) + noise * case.k.astype(np.float64)).astype(case.k.dtype)
        return replace(case, k=k, g=np.full_like(case.g, -1e-3), beta=1 - case.beta / 100)

    return edit


def _segments(*rows):
    """Rows of (segment id, token count), repeated to fill the case. NaN lies under the padding."""

    def edit(case):
        batch, length = case.segment_ids.shape
        ids = np.int32([np.resize(np.repeat(*zip(*rows[b % len(rows)], strict=True)), length) for b in range(batch)])
        poisoned = {name: getattr(case, name).copy() for name in INPUTS[:5]}
        for x in poisoned.values():
            x[ids == 0] = np.nan
        return replace(case, segment_ids=ids, **poisoned)

    return edit


# Name: (how its shape departs from random_case's, what is done to the random values).
CASES = {
    "random": ({}, None),
    "no_decay": ({}, _decay(0)),
    "decay_0.001": ({}, _decay(-1e-3)),
    "decay_2": ({}, _decay(-2)),
    "decay_30": ({}, _decay(-30)),
    "mixed_decay": ({}, _decay(0, 0, -1e-3, -1e-3, -2, -30)),
    "strong_then_slow_decay": ({}, _strong_then_slow),
    "total_decay": ({}, _decay(*[-1e-3] * 14, -1e4, -np.inf)),
    "repeated_key": ({}, _repeated_key(0)),
    "nearly_repeated_key": ({}, _repeated_key(0.1)),
    "tiny_segments": ({}, _segments([(1, 1), (2, 2), (3, 3)], [(7, 1), (3, 1)])),
    "edges_63_64_65": ({}, _segments([(1, 63), (2, 1), (3, 1), (4, 191)], [(1, 64), (2, 65), (3, 127)])),
    "edges_127_128_129": ({}, _segments([(1, 127), (2, 1), (3, 1), (4, 127)], [(1, 128), (2, 127), (3, 1)])),
    "left_padding": ({}, _segments([(0, 3), (1, 253)], [(0, 200), (1, 56)])),
    "right_padding": ({}, _segments([(1, 255), (0, 1)], [(1, 64), (0, 192)])),
    "padding_between": ({}, _segments([(1, 60), (0, 8), (1, 30), (0, 3), (2, 155)], [(1, 64), (0, 64), (2, 128)])),
    "all_padding_row": ({}, _segments([(0, 1)], [(1, 1)])),
    "no_state_or_segments": ({}, lambda case: replace(case, state=None, segment_ids=None)),
    **{
        f"ratio_{r}": ({"batch": 1, "length": 134, "key_heads": 2, "ratio": r}, _segments([(1, 50), (2, 83), (0, 1)]))
        for r in (1, 2, 3, 4)
    },
    **{f"length_{t}": ({"length": t}, None) for t in (1, 3, 63, 64, 65)},
    "slow_decay_2000": ({"batch": 1, "length": 2000, "ratio": 1}, _decay(-1e-4, -1e-3)),
}
SAME_SHAPE = tuple(name for name, (shape, _) in CASES.items() if not shape and name != "no_state_or_segments")
OTHER_SHAPES = tuple(name for name in CASES if name not in SAME_SHAPE)


def make_case(name, dtype="float32", **shape):
    """The named case. `shape` takes random_case's arguments; the case's own come first."""
    own_shape, edit = CASES[name]
    case = random_case(dtype, **(shape | own_shape))
    return edit(case) if edit else case


def unnormalized(case):
    """The case for `normalized_delta_rule`: queries and keys get lengths from 1e-3, where epsilon counts, to 10."""
    rng = np.random.default_rng(3)
    q, k = (_unit(x.astype(np.float64)) * 10 ** rng.uniform(-3, 1, (*x.shape[:3], 1)) for x in (case.q, case.k))
    return replace(case, q=q.astype(case.q.dtype), k=k.astype(case.k.dtype), normalize=True)


def _normalizing_oracle(case):
    """Rounds the unit vectors to the inputs' dtype, as `normalize_query_key` is defined to."""
    raw = {name: np.nan_to_num(getattr(case, name).astype(np.float64)) for name in "qk"}
    scale = {"q": case.q.shape[-1] ** -0.5, "k": 1.0}
    norm = {name: np.sqrt(np.square(x).sum(-1, keepdims=True) + 1e-6) for name, x in raw.items()}
    unit = {name: (scale[name] * x / norm[name]).astype(case.q.dtype) for name, x in raw.items()}
    results = oracle(replace(case, **unit))
    for name, x in raw.items():
        d_unit = scale[name] * results[f"d_{name}"]
        results[f"d_{name}"] = d_unit / norm[name] - x * (d_unit * x).sum(-1, keepdims=True) / norm[name] ** 3
    return results


def oracle(case):
    """RESULTS by name, in float64: the recurrence token by token, then its chain rule in reverse."""
    batch, length, heads, _ = case.v.shape
    ratio = heads // case.k.shape[2]
    state = np.zeros_like(case.d_final_state) if case.state is None else case.state
    ids = np.ones((batch, length)) if case.segment_ids is None else case.segment_ids
    arrays = (*case.inputs[:5], state, case.d_output, case.d_final_state)
    q, k, v, g, beta, state, d_output, d_final_state = (x.astype(np.float64) for x in arrays)
    results = dict(zip(RESULTS, map(np.zeros_like, (v, state, q, k, v, g, beta, state)), strict=True))
    for b, h in np.ndindex(batch, heads):
        memory, tape, segment = state[b, h], [], None
        for t in np.flatnonzero(ids[b]):
            keep = np.exp(g[b, t, h]) if segment in (None, ids[b, t]) else 0.0
            segment, key, decayed = ids[b, t], k[b, t, h // ratio], keep * memory
            error = v[b, t, h] - key @ decayed
            memory = decayed + np.outer(key, beta[b, t, h] * error)
            results["output"][b, t, h] = q[b, t, h // ratio] @ memory
            results["d_q"][b, t, h // ratio] += memory @ d_output[b, t, h]
            tape.append((t, keep, key, decayed, error))
        results["final_state"][b, h] = memory
        d_memory = d_final_state[b, h]
        for t, keep, key, decayed, error in reversed(tape):
            d_memory = d_memory + np.outer(q[b, t, h // ratio], d_output[b, t, h])
            d_error = results["d_v"][b, t, h] = beta[b, t, h] * (key @ d_memory)
            results["d_beta"][b, t, h] = key @ d_memory @ error
            results["d_k"][b, t, h // ratio] += beta[b, t, h] * (d_memory @ error) - decayed @ d_error
            d_decayed = d_memory - np.outer(key, d_error)
            results["d_g"][b, t, h] = np.vdot(d_decayed, decayed)
            d_memory = keep * d_decayed
        results["d_state"][b, h] = d_memory
    if case.state is None:
        del results["d_state"]
    return results


@partial(jax.jit, static_argnums=(0, 1))
def _with_gradients(rule, backend, inputs, segment_ids, cotangents):
    def forward(q, k, v, g, beta, state):
        return rule(q, k, v, g, beta, segment_ids=segment_ids, initial_state=state, backend=backend)

    outputs, backward = jax.vjp(forward, *inputs)
    return *outputs, *backward(cotangents)


def run(case, backend):
    """RESULTS by name, from the public function."""
    rule = normalized_delta_rule if case.normalize else gated_delta_rule
    results = _with_gradients(rule, backend, case.inputs, case.segment_ids, (case.d_output, case.d_final_state))
    return {name: np.asarray(x) for name, x in zip(RESULTS, results, strict=True) if x is not None}


def relative_error(actual, expected, floor=1e-30):
    """The largest error over the largest expected magnitude, or over `floor` if that is larger. NaN counts as inf."""
    assert actual.shape == expected.shape
    error = np.abs(np.asarray(actual, np.float64) - expected).max() / max(np.abs(expected).max(), floor)
    return float(np.inf if np.isnan(error) else error)


def errors(case, backend, floor=1e-30):
    """Each result's relative error. Under g = -30 the true d_g and d_state are near 1e-13: see `floor`."""
    actual = run(case, backend)
    assert (actual["output"].dtype, actual["final_state"].dtype) == (case.v.dtype, np.float32)
    return {name: relative_error(actual[name], expected, floor) for name, expected in case.expected.items()}


def assert_matches(case, backend, floor=1e-30):
    found = errors(case, backend, floor)
    assert max(found.values()) < TOLERANCE[case.v.dtype.name], found


def assert_step_matches(step, case):
    """Feeds an unpadded case to `step(q, k, v, g, beta, state)` token by token."""
    state, outputs = jnp.asarray(case.state), []
    for t in range(case.v.shape[1]):
        output, state = step(*(x[:, t] for x in case.inputs[:5]), state)
        outputs.append(np.asarray(output))
    assert (output.dtype, state.dtype) == (case.v.dtype, np.float32)
    assert relative_error(np.stack(outputs, 1), case.expected["output"]) < TOLERANCE[case.v.dtype.name]
    assert relative_error(state, case.expected["final_state"]) < TOLERANCE["float32"]
