"""Compiles the kernels for a TPU, with no TPU, and prints the compiler's static counts.

A bundle is one wide instruction. The counts leave out stalls and waits for memory, so they are not times.
The shapes are the 35B's, in bf16.
"""

import argparse
import os
import re
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

_TOPOLOGIES = {"v5p": "v5p:2x2x1", "v6e": "v6e:2x2"}
_UNITS = ("MXU", "XLU", "VALU", "VLOAD", "VSTORE")
_SIZE = 128
# Off a cloud VM, libtpu would ask a metadata server for these.
_OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5p-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "NO_GCE_CHECK": "true",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


class _Work(NamedTuple):
    function: Callable[..., Any]  # of the backend and the arrays
    arrays: list[tuple[tuple[int, ...], str]]
    tile: str  # the constant that sets its tile, within kernels_pallas
    choices: tuple[int, ...]
    trips: int = 1  # of the XLA version's loops, where the data decides it


def _with_backward(function: Callable[..., Any], *inputs: Any) -> Any:
    output, backward = import_module("jax").vjp(function, *inputs)
    return backward(output)


def _gdn(rule: str, backend: str, *inputs: Any, **options: Any) -> Any:
    """Heads are flat, as a layer's projections leave them."""
    q, k, v = (x.reshape(*x.shape[:-1], -1, _SIZE) for x in inputs[:3])
    output, state = getattr(import_module("kernels_pallas.gdn"), rule)(q, k, v, *inputs[3:], backend=backend, **options)
    return output.reshape(inputs[2].shape), state


def _scan(backend: str, ids: Any, *inputs: Any) -> Any:
    return _with_backward(lambda *x: _gdn("normalized_delta_rule", backend, *x, segment_ids=ids)[0], *inputs)


def _experts(backend: str, sizes: Any, *inputs: Any) -> Any:
    multiply = import_module("kernels_pallas.grouped_matmul").grouped_matmul
    return _with_backward(partial(multiply, group_sizes=sizes, backend=backend), *inputs)


def _attention(backend: str, ids: Any, *inputs: Any) -> Any:
    attend = import_module("kernels_pallas.attention").causal_attention
    return _with_backward(lambda *qkv: attend(*qkv, ids, backend=backend), *inputs)


def _gdn_arrays(*tokens: int) -> list[tuple[tuple[int, ...], str]]:
    return [((*tokens, heads * _SIZE), "bfloat16") for heads in (16, 16, 32)] + [((*tokens, 32), "float32")] * 2


_WORK = {
    "gdn": _Work(_scan, [((8, 2048), "int32"), *_gdn_arrays(8, 2048)], "gdn.tpu.HEADS_PER_STEP", (4, 8, 16)),
    "gdn_decode": _Work(
        partial(_gdn, "gated_delta_step"),
        [*_gdn_arrays(256), ((256, 32, _SIZE, _SIZE), "float32")],
        "gdn.decode_tpu.BLOCK_BYTES",
        (1 << 19, 1 << 20, 1 << 21),
    ),
    "experts": _Work(
        _experts,
        [((64,), "int32"), ((65536, 2048), "bfloat16"), ((64, 2048, 1024), "bfloat16")],
        "grouped_matmul.tpu.ROW_TILE",
        (128, 256, 512),
        65536 // 512,  # the fewest that these rows can take
    ),
    "attention": _Work(
        _attention,
        [((2, 1024), "int32"), *(((2, 1024, heads, 256), "bfloat16") for heads in (16, 2, 2))],
        "attention.tpu.BLOCK",
        (256, 512, 1024),
    ),
}


def main() -> None:
    """Runs the command."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tpu_bundles", description=__doc__)
    parser.add_argument("work", nargs="*", choices=_WORK, help="all, if none is named")
    parser.add_argument("--chip", choices=_TOPOLOGIES, action="append", help="both, if none is named")
    parser.add_argument("--tiles", action="store_true", help="compile other tile sizes beside the shipped one")
    parser.add_argument("--xla", action="store_true", help="compile the XLA backend too, for comparison (slow)")
    args = parser.parse_args()
    if find_spec("libtpu") is None:
        parser.error("the TPU compiler is not installed; install the tpu extra")
    with tempfile.TemporaryDirectory() as dumps:
        flags = f"--xla_jf_dump_to={dumps} --xla_jf_dump_llo_text=true --xla_jf_dump_llo_pass_label_regex=final"
        # jax is imported only after this. A compilation cache would skip the compiler, and so the dumps.
        os.environ.update(_OFFLINE, LIBTPU_INIT_ARGS=flags, JAX_ENABLE_COMPILATION_CACHE="false")
        for name in args.work or _WORK:
            work = _WORK[name]
            path, _, constant = work.tile.rpartition(".")
            module = import_module(f"kernels_pallas.{path}")
            for chip in args.chip or _TOPOLOGIES:
                for tile in work.choices if args.tiles else [getattr(module, constant)]:
                    print(f"{name}, {chip}, {constant}={tile or 'as shipped'}", flush=True)
                    with mock.patch.object(module, constant, tile):
                        _report(chip, work, "tpu", Path(dumps))
                if args.xla:
                    print(f"{name}, {chip}, XLA backend", flush=True)
                    _report(chip, work, "xla", Path(dumps))


def _report(chip: str, work: _Work, backend: str, dumps: Path) -> None:
    import jax
    from jax.experimental import topologies

    mesh = jax.sharding.Mesh(topologies.get_topology_desc(_TOPOLOGIES[chip], "tpu").devices[:1], "device")
    arrays = [jax.ShapeDtypeStruct(*array, sharding=jax.NamedSharding(mesh, jax.P())) for array in work.arrays]
    state = [number for number, array in enumerate(arrays) if array.shape[-2:] == (_SIZE, _SIZE)]
    jax.clear_caches()  # The kernels' own jit would keep the last tile.
    with jax.set_mesh(mesh):
        traced = jax.jit(partial(work.function, backend), donate_argnums=state).trace(*arrays)
        try:
            program = traced.lower().compile().as_text()
        except jax.errors.JaxRuntimeError as error:
            return print(f"  refused: {str(error).splitlines()[0][:100]}")
    for dump in sorted(dumps.glob("*final_hlo-static-per-bundle-utilization.txt")):
        if kernel := re.search(r"gdn(?:_[a-z]+)+|t?gmm|splash_mha_[a-z]+", dump.name):
            bundles, use = _read_utilization(dump)
            shares = "  ".join(f"{unit} {use[unit]:3.0%}" for unit in _UNITS)
            print(f"  {kernel[0]:20}{bundles:12,} bundles a grid step  {shares}")
    trips = max(
        map(int, re.findall(r"\blength=(\d+)", str(traced.jaxpr))), default=work.trips if backend == "xla" else 1
    )
    print(f"  {'XLA operations':20}{_estimated_cycles(program or '', trips):12,} cycles, by XLA's own cost model")
    for dump in dumps.glob("*.txt"):
        dump.unlink()


def _read_utilization(dump: Path) -> tuple[int, dict[str, float]]:
    """The number of bundles, and the share of each unit's slots that they fill."""
    _, units, capacity, _, *bundles = dump.read_text().strip().splitlines()
    shares = np.loadtxt(bundles).mean(0) / np.loadtxt([capacity])
    return len(bundles), dict(zip(units.split(", "), shares, strict=True))


def _estimated_cycles(program: str, trips: int) -> int:
    """Sums the operations that carry an estimate; kernels have none. All but the entry's are in the scan's loops."""
    pattern = r'"estimated_cycles":"(\d{1,18})"'  # The largest int64 stands for "unknown".
    loops, entry = (sum(map(int, re.findall(pattern, part))) for part in program.split("\nENTRY "))
    return trips * loops + entry


if __name__ == "__main__":
    main()
