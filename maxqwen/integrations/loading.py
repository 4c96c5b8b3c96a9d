"""What `maxqwen chat` and `maxqwen serve` share: a model folder, hub id or run folder as an engine with its weights."""

import argparse
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from absl import logging

from maxqwen import files, memory
from maxqwen.chat import Tokenizer, load_tokenizer
from maxqwen.config.schema import ModelConfig, RolloutConfig, RolloutMeshConfig
from maxqwen.engine import Capacity
from maxqwen.engine.native import NativeEngine
from maxqwen.errors import UserError
from maxqwen.hub import hub_id, resolve_model
from maxqwen.layers.weight import map_weights, named_weights, place
from maxqwen.mesh import SAMPLER_RULES, build_mesh, check_divides, describe
from maxqwen.model import Execution, Model
from maxqwen.run_folder import has_checkpoints, read_run_config, run_path
from maxqwen.weights.origin import WEIGHTS_KEY, Origin

# Fills in shapes, and gives the step that the weights are from: 0 unless they are a checkpoint's.
type Reader = Callable[[Model], tuple[Model, int]]


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**24:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {2**24 - 1:,}")
    return int(text)


def model_parser(program: str, description: str, tokens: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(program, description=description, allow_abbrev=False)
    add = parser.add_argument
    add("model", metavar="MODEL_OR_RUN", help="a model folder, a hub id or a run's folder")
    add("--tokenizer", metavar="MODEL", help="a folder or hub id, if the model has no tokenizer")
    add("--dtype", choices=("bfloat16", "float32"), help="by default bfloat16 on accelerators and float32 on CPU")
    add("--max-prompt-tokens", type=positive, default=tokens, metavar="N", help="longest prompt (%(default)s)")
    add("--max-new-tokens", type=positive, default=tokens, metavar="N", help="longest reply (%(default)s)")
    add("--tensor", type=positive, default=1, metavar="N", help="devices that split each layer (1)")
    add("--expert", type=positive, default=1, metavar="N", help="devices that split the experts (1)")
    return parser


def load_engine(options: argparse.Namespace, slots: int, devices: Sequence[Any]) -> tuple[NativeEngine, Tokenizer]:
    """`options` come from `model_parser`. Devices beyond `--tensor` × `--expert` hold replicas."""
    origin, read = _locate(options.model)
    tokenizer = load_tokenizer(resolve_model(options.tokenizer) if options.tokenizer else origin.tokenizer)
    execution = Execution(options.dtype or ("float32" if devices[0].platform == "cpu" else "bfloat16"))
    try:
        mesh = build_mesh(RolloutMeshConfig(tensor=options.tensor, expert=options.expert), devices, "-")
        check_divides(origin.architecture, mesh, SAMPLER_RULES, "-")
    except UserError as error:
        raise UserError(str(error).replace("-.data=-1, ", "").replace("-.", "--")) from None
    capacity = Capacity(slots, options.max_prompt_tokens, options.max_new_tokens, RolloutConfig().prefill_chunk)
    engine = NativeEngine(origin.architecture, execution, mesh, capacity, tokenizer.stop_ids, tokenizer.decode)
    _check_fits(engine, options.model)
    count = memory.parameter_count(engine.shapes)
    logging.info("Model: %s, %s parameters, %s, on %s", options.model, f"{count:,}", execution.dtype, describe(mesh))
    scanned, step = read(place(Model(origin.architecture, execution), mesh, SAMPLER_RULES, execution.dtype))
    engine.load(_unroll(scanned, engine.shapes), step)
    return engine, tokenizer


def _locate(name: str) -> tuple[Origin, Reader]:
    names = () if hub_id(name) else resolve_model(name).files
    if "config.yml" in names and "config.json" not in names:
        run = run_path(name)
        export = run / "export"
        if not (export / "config.json").exists():
            config = read_run_config(run)
            origin = Origin(config.model, config.seed)
            return origin, partial(_read_checkpoint, run, origin)
        checkpoints = () if files.is_remote(run) else run.glob("checkpoints/*")
        if any(checkpoint.stat().st_mtime > export.stat().st_mtime for checkpoint in checkpoints):
            logging.warning("%s is older than the run's last checkpoint, which `maxqwen export` writes out.", export)
        name = str(export)
    origin = Origin(ModelConfig(path=name), seed=0)
    return origin, lambda shapes: (origin.weights(shapes), 0)


def _read_checkpoint(run: Path, origin: Origin, shapes: Model) -> tuple[Model, int]:
    from maxqwen.checkpoint import Checkpoints  # Orbax takes seconds to import.

    if not has_checkpoints(run) or not (checkpoints := Checkpoints(run)).steps:
        raise UserError(f"{run} has neither an export nor a checkpoint yet")
    step = checkpoints.steps[-1]
    if checkpoints.origin(step)[WEIGHTS_KEY] != origin.check(shapes):
        raise UserError(f"{origin.source.name} is not the model that {run} began from, so it cannot shape its weights")
    logging.info("Reading the checkpoint of step %d", step)
    weights = checkpoints.restore(step, {"weights": named_weights(shapes)})["weights"]
    return map_weights(lambda name, _: weights[name], shapes), step


def _unroll(scanned: Model, shapes: Model) -> Model:
    """Frees each stack as it goes, where `Model.unrolled` would need room for two models."""
    weights, wanted, layers = named_weights(scanned), named_weights(shapes), {}
    for name, stack in weights.items():
        if name.startswith("layers."):
            _, position, rest = name.split(".", 2)
            for period, layer in enumerate(jax.jit(jnp.unstack, out_shardings=wanted[name].sharding)(stack)):
                layers[f"layers.{period * len(scanned.layers) + int(position)}.{rest}"] = layer.block_until_ready()
            stack.delete()
    return map_weights(lambda name, _: layers.get(name, weights.get(name)), shapes)


def _check_fits(engine: NativeEngine, name: str) -> None:
    mesh, capacity, device = engine.mesh, engine.capacity, engine.mesh.devices.flat[0]
    weights = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(engine.shapes))
    length = capacity.max_prompt_tokens + capacity.max_new_tokens
    caches = memory.cache_bytes(engine.shapes, mesh.abstract_mesh, capacity.slots, length)
    available = memory.host_bytes() / mesh.size if device.platform == "cpu" else memory.device_bytes(device)
    if weights + caches > available:
        raise UserError(
            f"{name} needs {weights / memory.GIB:,.1f} GiB for weights and {caches / memory.GIB:,.1f} for caches on a "
            f"device that has {available / memory.GIB:,.1f}. Split it with --tensor or --expert, or lower the limits"
        )
