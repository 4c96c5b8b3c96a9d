"""Compiles the Gated DeltaNet kernels for a TPU, with no TPU, and prints the compiler's static counts.

A bundle is one wide instruction. The counts leave out stalls and waits for memory, so they are not times.
The shape is the 35B's in bf16: 16 key heads and 32 value heads of 128, in 8 rows of 2,048 or 256 decoding rows.
"""

import argparse
import math
import os
import re
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

_TOPOLOGIES = {"v5p": "v5p:2x2x1", "v6e": "v6e:2x2"}
_UNITS = ("MXU", "XLU", "VALU", "VLOAD", "VSTORE")
_ROWS, _LENGTH, _DECODING_ROWS, _KEY_HEADS, _HEADS, _SIZE = 8, 2048, 256, 16, 32, 128
# Off a cloud VM, libtpu would ask a metadata server for these.
_OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5p-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tpu_bundles", description=__doc__)
    parser.add_argument("--chip", choices=_TOPOLOGIES, action="append", help="both, if none is named")
    parser.add_argument("--xla", action="store_true", help="compile the XLA backend too, for comparison (slow)")
    args = parser.parse_args()
    if find_spec("libtpu") is None:
        parser.error("the TPU compiler is not installed; install the tpu extra")
    with tempfile.TemporaryDirectory() as dumps:
        flags = f"--xla_jf_dump_to={dumps} --xla_jf_dump_llo_text=true --xla_jf_dump_llo_pass_label_regex=final"
        # jax is imported only after this. A compilation cache would skip the compiler, and so the dumps.
        os.environ.update(_OFFLINE, LIBTPU_INIT_ARGS=flags, JAX_ENABLE_COMPILATION_CACHE="false")
        for chip in args.chip or _TOPOLOGIES:
            for backend in ("tpu", "xla") if args.xla else ("tpu",):
                for name, program in _programs(backend).items():
                    print(f"{chip}, {backend} backend, {name}", flush=True)
                    _report(chip, *program, dumps=Path(dumps))


def _programs(backend: str) -> dict[str, tuple[Callable[..., Any], tuple[int, ...]]]:
    """Each function, with the token axes of its arguments. Heads are flat, as a layer's projections leave them."""
    import jax

    from kernels_pallas.gdn import gated_delta_step, normalized_delta_rule

    def with_heads(rule: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        q, k, v = (x.reshape(*x.shape[:-1], -1, _SIZE) for x in inputs[:3])
        output, state = rule(q, k, v, *inputs[3:], backend=backend, **options)
        return output.reshape(inputs[2].shape), state

    def forward(segment_ids: Any, *inputs: Any) -> Any:
        return with_heads(normalized_delta_rule, *inputs[:5], segment_ids=segment_ids)[0]

    def with_backward(segment_ids: Any, *inputs: Any) -> Any:
        output, backward = jax.vjp(partial(forward, segment_ids), *inputs[:5])
        return backward(output)

    return {
        "forward": (forward, (_ROWS, _LENGTH)),
        "forward and backward": (with_backward, (_ROWS, _LENGTH)),
        "decode step": (lambda _, *inputs: with_heads(gated_delta_step, *inputs), (_DECODING_ROWS,)),
    }


def _report(chip: str, function: Callable[..., Any], tokens: tuple[int, ...], dumps: Path) -> None:
    import jax
    from jax.experimental import topologies

    mesh = jax.sharding.Mesh(topologies.get_topology_desc(_TOPOLOGIES[chip], "tpu").devices[:1], "device")
    array = partial(jax.ShapeDtypeStruct, sharding=jax.NamedSharding(mesh, jax.P()))
    keys, values = (array((*tokens, heads * _SIZE), "bfloat16") for heads in (_KEY_HEADS, _HEADS))
    gates, state = array((*tokens, _HEADS), "float32"), array((tokens[0], _HEADS, _SIZE, _SIZE), "float32")
    earlier = set(dumps.iterdir())
    with jax.set_mesh(mesh):
        jitted = jax.jit(function, donate_argnums=(6,) if len(tokens) == 1 else ())  # A decode step's state.
        traced = jitted.trace(array(tokens, "int32"), keys, keys, values, gates, gates, state)
        program = traced.lower().compile().as_text()

    jaxpr = str(traced.jaxpr)
    for dump in sorted(set(dumps.glob("*gdn_*final_hlo-static-per-bundle-utilization.txt")) - earlier):
        steps = math.prod(map(int, re.findall(r"grid=\(([\d, ]+)\)", jaxpr)[0].split(",")))
        bundles, use = _read_utilization(dump)
        kernel = re.findall(r"gdn(?:_[a-z]+)+", dump.name)[0]
        shares = "  ".join(f"{unit} {use[unit]:3.0%}" for unit in _UNITS)
        print(f"  {kernel:20}{bundles * steps:12,} bundles ({bundles:,} x {steps:,} grid steps)  {shares}")
    trips = max(map(int, re.findall(r"\blength=(\d+)", jaxpr)), default=1)
    print(f"  {'XLA operations':20}{_estimated_cycles(program or '', trips):12,} cycles, by XLA's own cost model")


def _read_utilization(dump: Path) -> tuple[int, dict[str, float]]:
    """The number of bundles, and the share of each unit's slots that they fill."""
    _, units, capacity, _, *bundles = dump.read_text().strip().splitlines()
    shares = np.loadtxt(bundles).mean(0) / np.loadtxt([capacity])
    return len(bundles), dict(zip(units.split(", "), shares, strict=True))


def _estimated_cycles(program: str, trips: int) -> int:
    """Sums the operations that carry an estimate; kernels have none. All but the entry's are in the chunk loops."""
    loops, entry = (sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', x))) for x in program.split("\nENTRY "))
    return trips * loops + entry


if __name__ == "__main__":
    main()
