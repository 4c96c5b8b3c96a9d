"""Lowers programs for a TPU slice without libtpu, and reads from them what the compiler would have checked.

CPU devices stand in for the chips, and the CPU compiler's run of XLA's partitioner gives each chip's buffers and
collectives. Nothing here knows how the TPU's compiler would fuse or spill.
"""

import math
import re
import tempfile
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from jax._src import compilation_cache
from jax._src import mesh as private_mesh
from jax._src.lib import xla_client
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Jaxpr, subjaxprs
from jax.sharding import AbstractDevice

MIB = 2**20
COLLECTIVE = "(?:all-gather|all-reduce|reduce-scatter|all-to-all|ragged-all-to-all|collective-permute)(?:-start)?"


class Chip(NamedTuple):
    device: AbstractDevice
    version: pltpu.ChipVersion
    default_vmem: int  # what a kernel may use unless it asks for more


CHIPS = {
    "v5p": Chip(AbstractDevice("TPU v5p", 2, "tpu"), pltpu.ChipVersion.TPU_V5P, 16 * MIB),
    "v6e": Chip(AbstractDevice("TPU v6 lite", 1, "tpu"), pltpu.ChipVersion.TPU_V6E, 32 * MIB),
}


@contextmanager
def pretended_slice(chip, count):
    """Yields devices on whose meshes every program is lowered for that chip. Each `Lowered` keeps its `jaxpr`."""
    lower = jax.stages.Traced.lower

    def lower_for_tpu(traced):
        lowered = lower(traced, lowering_platforms=("tpu",))
        return Program(lowered, traced.jaxpr.jaxpr, lowered.out_info)

    devices = xla_client.make_cpu_client(num_devices=count).devices()
    with (
        mock.patch.object(private_mesh, "abstract_device_from", lambda _: CHIPS[chip].device),
        mock.patch.object(jax.stages.Traced, "lower", lower_for_tpu),
    ):
        yield devices
    jax.clear_caches()


class Program(NamedTuple):
    """Stands for a `Lowered`."""

    lowered: jax.stages.Lowered
    jaxpr: Jaxpr
    out_info: object

    @property
    def kernels(self):
        """Its calls of Pallas kernels."""
        return [each for each in equations(self.jaxpr) if each.primitive.name == "pallas_call"]

    def partitioned(self):
        """The text of one chip's program."""
        uncached = mock.patch.object(compilation_cache, "is_cache_used", lambda _: False)  # A hit dumps nothing.
        with tempfile.TemporaryDirectory() as folder, uncached:
            options = {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"}
            with suppress(jax.errors.JaxRuntimeError):  # It fails later, at the first kernel.
                self.lowered.compile(options)
            [dump] = Path(folder).glob("*after_spmd-partitioning*.txt")
            return dump.read_text()


def equations(jaxpr):
    seen, pending = set(), [jaxpr]
    while pending:
        if id(jaxpr := pending.pop()) not in seen:
            seen.add(id(jaxpr))
            yield from jaxpr.eqns
            pending += subjaxprs(jaxpr)


def kernel_name(kernel):
    return kernel.params["name"] or kernel.params["jaxpr"].debug_info.func_src_info.rpartition("/")[2].partition(".")[0]


def check_tiles(kernel):
    """A block, and a part of an array that a kernel copies itself, ends in whole tiles or spans the whole dimension."""
    mappings = kernel.params["grid_mapping"].block_mappings
    parts = [
        ([getattr(size, "block_size", 1) for size in each.block_shape], each.array_aval.shape) for each in mappings
    ]
    for copy in equations(kernel.params["jaxpr"]):
        if copy.primitive.name == "dma_start":
            for end in copy.params["tree"].unflatten([each.aval for each in copy.invars])[:2]:
                if indexer := next(iter(getattr(end, "transforms", ())), None):
                    parts.append(([getattr(index, "size", 1) for index in indexer.indices], indexer.shape))
    for part, whole in parts:
        for size, extent, tile in zip(part[::-1], whole[::-1], (128, 8), strict=False):
            assert size == extent or size % tile == 0, f"{kernel_name(kernel)}: {part} of {whole} is not whole tiles"


def padded_bytes(aval):
    *leading, rows, columns = (1, 1, *aval.shape)
    sublanes = 8 * max(1, 4 // aval.dtype.itemsize)
    return math.prod(leading) * -(-rows // sublanes) * sublanes * -(-columns // 128) * 128 * aval.dtype.itemsize


def kernel_memory(kernel):
    """Bytes of VMEM and of scalar memory. Blocks are held twice.

    The largest load, and three of the largest value that is computed, stand for the compiler's temporaries.
    """
    grid, body = kernel.params["grid_mapping"], kernel.params["jaxpr"]
    refs = [each.aval for each in body.invars]
    blocks = refs[grid.slice_block_ops]
    scoped = [each.params["jaxpr"] for each in equations(body) if each.primitive.name == "run_scoped"]
    held = [*refs, *blocks, *(each.aval for jaxpr in scoped for each in jaxpr.invars)]
    spaces = [(str(ref.memory_space or "vmem").lower(), ref) for ref in held]
    largest = Counter()
    # A gather's indices get a last axis of 1, which Mosaic takes off again before it lays them out.
    indices = {each.invars[1] for each in equations(body) if each.primitive.name == "gather"}
    for equation in equations(body):
        if indices.intersection(equation.outvars):
            continue
        kind = "loaded" if equation.primitive.name == "get" else "computed"
        largest[kind] = max([largest[kind], *(padded_bytes(each.aval) for each in equation.outvars)])
    vmem = sum(padded_bytes(ref) for space, ref in spaces if space in ("vmem", "default"))
    smem = sum(4 * math.prod(ref.shape) for space, ref in spaces if space == "smem")
    return vmem + largest["loaded"] + 3 * largest["computed"], smem


def check_memory(kernel, chip):
    facts = pltpu.get_tpu_info_for_chip(CHIPS[chip].version, CHIPS[chip].device.num_cores)
    limit = getattr(kernel.params["compiler_params"], "vmem_limit_bytes", None) or CHIPS[chip].default_vmem
    vmem, smem = kernel_memory(kernel)
    name = kernel_name(kernel)
    assert limit <= facts.vmem_capacity_bytes, f"{name} asks for {limit / MIB:.0f} MiB of VMEM, more than a {chip} has"
    assert vmem <= limit, f"{name} needs {vmem / MIB:.1f} MiB of VMEM, and may use {limit / MIB:.1f}"
    assert smem <= facts.smem_capacity_bytes, f"{name} needs {smem / MIB:.1f} MiB of scalar memory"


def result_shapes(text, operation=r"[\w-]+"):
    """The shapes of those operations' results in a program's text, without dimensions of 1."""
    results = re.findall(rf"= (\(.*?\)|\S+) {operation}\(", text)
    shapes = (shape for each in set(results) for shape in re.findall(r"\[([\d,]+)\]", each))
    return {tuple(int(size) for size in shape.split(",") if size != "1") for shape in shapes}


def check_buffers(name, text, layout):
    """No chip holds all of a layer's experts or a whole split row, and no logits or caches travel."""
    shape, meshes, workload = layout.model.architecture, layout.meshes, layout.workload
    vocabulary, hidden = shape.vocab_size, shape.hidden_size
    for sizes in result_shapes(text):
        if shape.moe and shape.moe.experts in sizes[:-2] and hidden in sizes[-2:]:
            assert math.prod(sizes[-2:]) < shape.moe.expert_width * hidden, f"{name}: all experts in {sizes}"
        if meshes.trainer.shape["context"] > 1 and sizes != (vocabulary, hidden):
            # The layer loop stacks a chip's share of each period's weights and of its input.
            is_stack = sizes[:1] == (len(shape.layer_types) // 4,) and workload.row_length not in sizes
            assert math.prod(sizes[is_stack:]) < workload.row_length * hidden, f"{name}: a whole row in {sizes}"
    moved = result_shapes(text, COLLECTIVE)
    if name in ("gradient", "score"):
        assert any(sizes[-2:] == (vocabulary, hidden) for sizes in moved), "FSDP gathers the head, and none was seen"
    for sizes in moved:
        # The sampler cuts the vocabulary into blocks of 128.
        if vocabulary in sizes or sizes[-2:] == (vocabulary // 128, 128):
            is_head = name in ("gradient", "score", "teacher", "load", "sync") and hidden in sizes
            assert is_head, f"{name}: logits or embedding in {sizes}"
        if name in ("prefill", "copy", "decode"):
            state = (shape.gdn.key_size, shape.gdn.value_size)
            capacity = workload.sampler.capacity
            lengths = capacity.max_prompt_tokens + capacity.max_new_tokens, 256, layout.engine.page_size
            keys = {(length, shape.attention.head_size) for length in lengths}
            assert len(sizes) < 3 or sizes[-2:] not in {state, *keys}, f"{name}: a cache in {sizes}"
