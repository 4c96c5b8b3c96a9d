"""What `maxqwen chat` and `maxqwen serve` share: a model folder, hub id or run folder as an engine with its weights."""

import argparse
from collections.abc import Sequence
from typing import Any

from absl import logging

from maxqwen.chat import Renderer, load_renderer
from maxqwen.config.schema import ModelConfig, RolloutConfig, RolloutMeshConfig
from maxqwen.distributed.devices import GIB, available_bytes
from maxqwen.distributed.mesh import SAMPLER_RULES, build_mesh, check_divides, describe
from maxqwen.engine import Capacity
from maxqwen.engine.native import NativeEngine
from maxqwen.errors import UserError
from maxqwen.model import Execution, resolve_dtype
from maxqwen.storage.hub import resolve_model
from maxqwen.train import memory
from maxqwen.train.saved import find_model


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**24:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {2**24 - 1:,}")
    return int(text)


def model_parser(program: str, description: str, tokens: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(program, description=description, allow_abbrev=False)
    add = parser.add_argument
    add("model", metavar="MODEL_OR_RUN", help="a model folder, a hub id, an adapter or a run's folder")
    add("--tokenizer", metavar="MODEL", help="a folder or hub id, if the model has no tokenizer")
    add("--dtype", choices=("bfloat16", "float32"), help="by default bfloat16 on accelerators and float32 on CPU")
    add("--max-prompt-tokens", type=positive, default=tokens, metavar="N", help="longest prompt (%(default)s)")
    add("--max-new-tokens", type=positive, default=tokens, metavar="N", help="longest reply (%(default)s)")
    add("--tensor", type=positive, default=1, metavar="N", help="devices that split each layer (1)")
    add("--expert", type=positive, default=1, metavar="N", help="devices that split the experts (1)")
    return parser


def load_engine(options: argparse.Namespace, slots: int, devices: Sequence[Any]) -> tuple[NativeEngine, Renderer]:
    """`options` come from `model_parser`. Devices beyond `--tensor` × `--expert` hold replicas."""
    saved = find_model(ModelConfig(path=options.model))
    origin = saved.origin
    tokenizer = load_renderer(resolve_model(options.tokenizer) if options.tokenizer else origin.tokenizer)
    execution = Execution(resolve_dtype(options.dtype or "auto", devices[0].platform), lora=saved.lora)
    try:
        mesh = build_mesh(RolloutMeshConfig(tensor=options.tensor, expert=options.expert), devices, "-")
        check_divides(origin.architecture, mesh, SAMPLER_RULES, "-")
    except UserError as error:
        raise UserError(str(error).replace("-.data=-1, ", "").replace("-.", "--")) from None
    capacity = Capacity(slots, options.max_prompt_tokens, options.max_new_tokens, RolloutConfig().prefill_chunk)
    engine = NativeEngine(origin.architecture, execution, mesh, capacity, tokenizer.stop_ids, tokenizer.decode)
    check_fits(engine, options.model, "Split it with --tensor or --expert, or lower the limits")
    count = memory.parameter_count(engine.shapes)
    logging.info("Model: %s, %s parameters, %s, on %s", options.model, f"{count:,}", execution.dtype, describe(mesh))
    engine.load(*saved.weights(engine.shapes))
    return engine, tokenizer


def check_fits(engine: NativeEngine, name: str, remedy: str) -> None:
    mesh, capacity = engine.mesh, engine.capacity
    weights = memory.shard_bytes(engine.shapes)
    length = capacity.max_prompt_tokens + capacity.max_new_tokens
    caches = memory.cache_bytes(engine.shapes, mesh.abstract_mesh, capacity.slots, length)
    available = available_bytes(mesh)
    if weights + caches > available:
        raise UserError(
            f"{name} needs {weights / GIB:,.1f} GiB for weights and {caches / GIB:,.1f} for caches on a "
            f"device that has {available / GIB:,.1f}. {remedy}"
        )
