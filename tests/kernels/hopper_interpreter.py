"""Runs the Mosaic GPU kernels of the delta rule and its convolution on CPU, in NumPy.

Pallas's own interpreter blocks one of XLA's threads for every waiting warpgroup, so these kernels hang it on a machine
with few cores. Here the warpgroups are coroutines. Asynchronous work happens at its least convenient moment (loads
at once; products and stores only when awaited) and fresh memory holds NaN, so a missing wait shows in the results.
"""

import operator
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax._src.pallas.mosaic_gpu.core import BarrierType, UntilingTransform
from jax._src.state.indexing import NDIndexer, Slice
from jax._src.state.types import AbstractRef, TransposeTransform
from jax.experimental.buffer_callback import buffer_callback

type _Run = Generator[None, None, list[Any]]  # Yields while it is blocked.

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
    },
    **{name: getattr(np, name) for name in ("exp", "exp2", "square", "tanh")},
    "and": operator.and_,
    "not": operator.invert,
    "or": operator.or_,
    "xor": operator.xor,
    "div": operator.floordiv,  # The kernels divide only indices.
    "rem": operator.mod,
    "shift_right_arithmetic": operator.rshift,
    "min": np.minimum,
    "max": np.maximum,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, no, yes: np.where(which, yes, no),
}
_IDENTITIES = {"convert_element_type", "layout_cast", "optimization_barrier", "wgmma_accumulator_store_p"}
_HARDWARE_ONLY = {"commit_smem", "set_max_registers_p", "async_prefetch"}


def interpret(kernel: Callable[..., Any], *arguments: Any) -> Any:
    """`kernel(*arguments)` for a `plgpu.kernel` on a one-dimensional grid."""
    traced, outputs = jax.make_jaxpr(kernel, return_shape=True)(*arguments)
    [launch] = traced.eqns[0].params["call"].eqns
    [body], [mesh] = launch.params["jaxprs"], launch.params["meshes"]
    leaves = jax.tree.leaves(arguments)
    refs = [i for i, x in enumerate(leaves) if isinstance(jax.typeof(x), AbstractRef)]
    values = [x[...] if i in refs else x for i, x in enumerate(leaves)]

    def run(_: Any, results: Any, *inputs: Any) -> None:
        fresh, updated = ([np.asarray(x) for x in jax.tree.leaves(group)] for group in results)
        arrays = [np.asarray(x) for x in inputs]
        for array in fresh:
            array[...] = -1 if array.dtype.kind == "i" else np.nan
        for i, array in zip(refs, updated, strict=True):
            array[...], arrays[i] = arrays[i], array
        with np.errstate(all="ignore"):
            for block in range(mesh.grid[0]):
                _run_block(body, [*arrays, *fresh], mesh, block)

    results, updated = buffer_callback(run, (outputs, [values[i] for i in refs]))(*values)
    for i, value in zip(refs, updated, strict=True):
        leaves[i][...] = value
    return results


@dataclass
class _Barrier:
    needed: int
    arrivals: int = 0
    phases_seen: dict[int, int] = field(default_factory=dict)  # By warpgroup.

    def wait(self, warpgroup: int) -> Generator[None]:
        phase = self.phases_seen[warpgroup] = self.phases_seen.get(warpgroup, 0) + 1
        while self.arrivals < phase * self.needed:
            yield
        if self.arrivals >= (phase + 1) * self.needed:
            raise RuntimeError("a barrier completed twice before a warpgroup waited for it")


@dataclass
class _Product:
    operands: Sequence[Any]
    value: Any = None

    def compute(self) -> None:
        onto, a, b = self.operands
        onto = onto.value if isinstance(onto, _Product) else onto
        self.value = (onto + a.astype(np.float32) @ b.astype(np.float32)).astype(onto.dtype)


def _run_block(body: Any, arrays: list[Any], mesh: Any, block: int) -> None:
    [scope] = body.eqns
    named = dict(zip(body.invars, arrays, strict=True))
    inner = scope.params["jaxpr"]
    scratch = [_allocate(var.aval) for var in inner.invars]
    barriers = [barrier for array in scratch if array.dtype == object for barrier in array.flat]
    refs = [*(named[var] for var in scope.invars), *scratch]
    axes = [{mesh.grid_names[0]: block, mesh.thread_name: i} for i in range(mesh.num_threads)]
    running = [_Warpgroup(i, axes[i]).run(inner, refs) for i in range(mesh.num_threads)]
    while running:
        before = len(running), sum(barrier.arrivals for barrier in barriers)
        running = [warpgroup for warpgroup in running if next(warpgroup, "finished") is None]
        if before == (len(running), sum(barrier.arrivals for barrier in barriers)):
            raise RuntimeError("deadlock: every warpgroup waits for a barrier")


def _allocate(aval: Any) -> np.ndarray:
    if isinstance(aval.dtype, BarrierType):
        return np.reshape([_Barrier(aval.dtype.num_arrivals) for _ in range(aval.size)], aval.shape)  # type: ignore[arg-type]
    return np.full(aval.shape, np.nan, aval.dtype)


def _views(refs: Sequence[Any], trees: Sequence[Any], leaves: Sequence[Any]) -> list[Any]:
    """Each of `refs` as its tree of transforms sees it; the trees take their leaves in turn."""
    views, remaining = [], iter(leaves)
    for ref, tree in zip(refs, trees, strict=True):
        for transform in () if tree is None else tree.unflatten([next(remaining) for _ in range(tree.num_leaves)]):
            if isinstance(transform, UntilingTransform):  # Any arrangement does, as long as it is always the same.
                *leading, rows, columns, height, width = ref.shape
                ref = ref.reshape(*leading, rows * height, columns * width)
            elif isinstance(transform, TransposeTransform):
                ref = ref.transpose(transform.permutation)
            elif isinstance(transform, NDIndexer):
                index = [
                    slice(i.start, i.start + i.size) if isinstance(i, Slice) else int(i) for i in transform.indices
                ]
                ref = ref[(*index, ...)]
        views.append(ref)
    return views


class _Warpgroup:
    def __init__(self, index: int, axes: dict[str, int]) -> None:
        self.index, self.axes = index, axes
        self.products: deque[_Product] = deque()
        self.stores: deque[list[Any]] = deque([[]])  # Groups of copies; the last is still open.

    def run(self, jaxpr: Any, arguments: Sequence[Any]) -> _Run:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=True))

        def read(variables: Sequence[Any]) -> list[Any]:
            return [np.asarray(x.val, x.aval.dtype) if hasattr(x, "val") else values[x] for x in variables]

        for eqn in jaxpr.eqns:
            name, inputs = eqn.primitive.name, read(eqn.invars)
            if name in ("jit", "cond", "scan", "while", "barrier_wait"):
                results = yield from self._control(name, inputs, eqn.params)
            else:
                results = self._apply(name, inputs, eqn.params)
            for var, x in zip(eqn.outvars, results, strict=True):
                values[var] = x if isinstance(x, _Product) else np.asarray(x).astype(var.aval.dtype, copy=False)
        return read(jaxpr.outvars)

    def _control(self, name: str, inputs: list[Any], params: dict[str, Any]) -> _Run:
        match name:
            case "jit":
                return (yield from self.run(params["jaxpr"], inputs))
            case "cond":
                return (yield from self.run(params["branches"][inputs[0]], inputs[1:]))
            case "scan":
                constants = len(inputs) - len(params["jaxpr"].outvars)
                for _ in range(params["length"]):
                    inputs[constants:] = yield from self.run(params["jaxpr"], inputs)
                return inputs[constants:]
            case "while":
                start, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
                while (yield from self.run(params["cond_jaxpr"], inputs[:start] + inputs[end:]))[0]:
                    inputs[end:] = yield from self.run(params["body_jaxpr"], inputs[start:])
                return inputs[end:]
        [barrier] = _views(inputs[:1], [params["transforms_treedef"]], inputs[1:])
        yield from barrier.item().wait(self.index)
        return []

    def _apply(self, name: str, inputs: list[Any], params: dict[str, Any]) -> list[Any]:
        def views(count: int, *trees: str) -> list[Any]:
            return _views(inputs[: len(trees)], [params[tree] for tree in trees], inputs[count:])

        match name:
            case _ if name in _ARITHMETIC:
                return [_ARITHMETIC[name](*inputs)]
            case _ if name in _IDENTITIES:
                return inputs if name == "optimization_barrier" else inputs[:1]
            case "axis_index":
                return [self.axes[params["axis_name"]]]
            case "iota":
                return [np.indices(params["shape"])[params["dimension"]]]
            case "broadcast_in_dim":
                new = [axis for axis in range(len(params["shape"])) if axis not in params["broadcast_dimensions"]]
                return [np.broadcast_to(np.expand_dims(inputs[0], tuple(new)), params["shape"])]
            case "concatenate":
                return [np.concatenate(inputs, params["dimension"])]
            case "slice":
                return [inputs[0][tuple(map(slice, params["start_indices"], params["limit_indices"]))]]
            case "reduce_sum":
                return [inputs[0].sum(params["axes"])]
            case "get" | "load":
                return [views(1, "tree")[0].copy()]
            case "swap":
                [target] = views(2, "tree")
                old, target[...] = target.copy(), inputs[1]
                return [old]
            case "wgmma":
                self.products.append(
                    _Product(views(3, "acc_transforms_tree", "a_transforms_tree", "b_transforms_tree"))
                )
                return [self.products[-1]]
            case "wgmma_accumulator_deref_p":
                while len(self.products) > params["wait_n"]:
                    self.products.popleft().compute()
                if inputs[0].value is None:
                    raise RuntimeError("a product was read before it had finished")
                return [inputs[0].value]
            case "copy_gmem_to_smem":
                source, target, barrier = views(3, *(f"{x}_transforms_treedef" for x in ("src", "dst", "barrier")))
                target[...] = source
                barrier.item().arrivals += 1
            case "copy_smem_to_gmem":
                source, target = views(2, "src_transforms_treedef", "dst_transforms_treedef")
                self.stores[-1].append(partial(np.copyto, target, source))
                if params["commit_group"]:
                    self.stores.append([])
            case "wait_smem_to_gmem":
                while len(self.stores) > params["n"] + 1:
                    for copy in self.stores.popleft():
                        copy()
            case "barrier_arrive":
                views(1, "transforms_treedef")[0].item().arrivals += bool(
                    not params["has_user_predicate"] or inputs[-1]
                )
            case _ if name not in _HARDWARE_ONLY:
                raise NotImplementedError(f"the interpreter lacks {name}")
        return []
