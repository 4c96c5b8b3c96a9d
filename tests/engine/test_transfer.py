import io
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from maxqwen.engine.remote import delta, pieces
from maxqwen.engine.remote.transfer import Snapshot, receive, send
from maxqwen.engine.remote.wire import Refusal
from tests.models import mesh_of

ONE = NamedSharding(mesh_of(), P())


def snapshot(values, version, sharding=ONE):
    return Snapshot({name: jax.device_put(value, sharding) for name, value in values.items()}, version)


def shapes_of(values, sharding=ONE):
    return {name: jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding) for name, value in values.items()}


def through(stream, shapes, held):
    return receive(io.BytesIO(b"".join(stream)).read, shapes, held)


@pytest.mark.parametrize(("dtype", "bits"), [(jnp.bfloat16, np.uint16), (jnp.float32, np.uint32)])
def test_delta_and_full_give_the_same_bits_between_any_layouts(monkeypatch, dtype, bits):
    monkeypatch.setattr(pieces, "PIECE_VALUES", 96 * 256)  # pieces that straddle shards, and a short last one
    rng = np.random.default_rng(0)
    # Every bf16 there is: both zeros, subnormals, infinities and each NaN.
    every = (np.arange(2**16, dtype=bits) * (1 if bits is np.uint16 else 0x10001)).reshape(256, 256)
    sign = bits(1 << (8 * every.itemsize - 1))
    ends = every.copy()
    ends[0, 0], ends[-1, -1] = ends[-1, -1], 0
    after = {"same": every, "negated": every ^ sign, "shuffled": rng.permuted(every), "down": every - 1, "ends": ends}
    old, new = (
        {name: value.view(dtype) for name, value in each.items()} for each in (dict.fromkeys(after, every), after)
    )
    source = NamedSharding(mesh_of(data=2, fsdp=2), P("fsdp") if bits is np.uint16 else P(None, "fsdp"))
    target = NamedSharding(mesh_of(tensor=2), P(None, "tensor") if bits is np.uint16 else P("tensor"))
    base, shapes = snapshot(old, 0, source), shapes_of(new, target)
    held = through(send(base), shapes, Snapshot({}, 0))
    results = [through(send(snapshot(new, 1, source), given), shapes, held) for given in (base, None)]
    assert results[0].checksum == results[1].checksum != held.checksum == base.checksum
    for result, values in ((results[0], new), (results[1], new), (held, old)):
        for name, value in values.items():
            assert np.asarray(result.weights[name]).tobytes() == value.tobytes()
            assert result.weights[name].sharding == target


@pytest.mark.parametrize("as_delta", [True, False])
def test_no_cut_and_no_flipped_bit_gives_wrong_weights(as_delta):
    old = {"a": np.arange(8, dtype=np.float32), "b": np.ones(8, np.float32)}
    new = {"a": old["a"] * (1 + (old["a"] > 4) * np.float32(1e-6)), "b": old["b"]}
    base, shapes = snapshot(old, 11), shapes_of(old)
    held = through(send(base), shapes, Snapshot({}, 0))
    stream = b"".join(send(snapshot(new, 12), base if as_delta else None))
    for damaged in [stream[:end] for end in range(len(stream))] + [stream + b"\0"]:
        with pytest.raises(Refusal):
            through([damaged], shapes, held)
    for place in range(len(stream)):
        flipped = bytearray(stream)
        flipped[place] ^= 1 << place % 8
        try:
            result = through([flipped], shapes, held)
        except Refusal:
            continue
        # Deflate has a few bits of padding, which mean nothing.
        assert as_delta and result.version == 12 and np.array_equal(result.weights["a"], new["a"])


def test_another_base_or_model_is_refused():
    values = {"a": np.arange(8, dtype=np.float32)}
    base, other, shapes = snapshot(values, 1), snapshot({"a": -values["a"]}, 1), shapes_of(values)
    held = through(send(other), shapes, Snapshot({}, 0))
    list(send(base))
    with pytest.raises(Refusal, match=r"base \(version 1\)"):
        through(send(snapshot(values, 2), base), shapes, held)
    with pytest.raises(Refusal, match="names, shapes or dtypes"):
        through(send(base), shapes_of({"b": values["a"]}), held)


def test_a_delta_cannot_reach_or_swell_beyond_its_piece():
    old = np.zeros(1000, np.uint16)
    for new in (np.ones(1000, np.uint16), (np.arange(1000) == 999).astype(np.uint16)):
        with pytest.raises(ValueError, match=r"wrong length|outside"):
            delta.apply(old[:10], delta.encode(old, new))


def test_a_delta_costs_little_more_than_its_entropy():
    rng, share = np.random.default_rng(0), 0.02
    old = rng.integers(2**16, size=2**19, dtype=np.uint16)
    new = old + rng.choice([0, 1, -1], old.size, p=[1 - share, share / 2, share / 2]).astype(np.uint16)
    entropy = -(share * np.log2(share / 2) + (1 - share) * np.log2(1 - share)) * old.size / 8
    assert len(delta.encode(old, new)) < 1.2 * entropy and delta.encode(old, old) == b""


@pytest.mark.parametrize("as_delta", [True, False])
def test_both_ends_together_hold_a_few_pieces_whatever_the_weights_size(monkeypatch, as_delta):
    monkeypatch.setattr(pieces, "PIECE_VALUES", 2**16)
    monkeypatch.setattr("maxqwen.engine.remote.transfer._THREADS", 2)
    # A CPU device may adopt NumPy's buffer where an accelerator copies it, and would then be counted as the host.
    monkeypatch.setattr(jax, "device_put", lambda *arguments, put=jax.device_put: put(*arguments).copy())
    old = {"a": np.arange(2**22, dtype=np.float32).reshape(-1, 1024)}  # 64 pieces
    base, shapes = snapshot(old, 0), shapes_of(old)
    held = through(send(base), shapes, Snapshot({}, 0))
    new = snapshot({"a": old["a"] + (old["a"] % 50 == 0)}, 1)
    frames, buffer = send(new, base if as_delta else None), bytearray()

    def read(size):
        if len(buffer) < size:
            buffer.extend(next(frames, b""))
        data, buffer[:size] = bytes(buffer[:size]), b""
        return data

    tracemalloc.start()
    try:
        result = receive(read, shapes, held)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(result.weights["a"], new.weights["a"])
    assert 2**18 < peak < 2 * 8 * 2**18  # some copies of a piece for each thread
