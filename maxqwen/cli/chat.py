"""`maxqwen chat`: talk to a model in the terminal. Replies go to stdout, and their reasoning to stderr."""

import argparse
import io
import secrets
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

import jax
from absl import logging

from maxqwen.chat import Renderer
from maxqwen.config.redaction import printable
from maxqwen.distributed.compilation import configure_jax
from maxqwen.engine import Completion, Request, Sampling
from maxqwen.engine.native import NativeEngine
from maxqwen.engine.remote import wire
from maxqwen.errors import UserError
from maxqwen.serve.loading import load_engine, model_parser
from maxqwen.serve.replies import Field, Reply, chat_request

_TOKENS_AT_A_TIME = 2


def main(argv: list[str] | None = None) -> None:
    parser = model_parser("maxqwen chat", "Talks to a model. /clear forgets the conversation; Ctrl-D ends it.", 4096)
    add = parser.add_argument
    add("--prompt", metavar="TEXT", help="answer this and exit")
    add("--system", metavar="TEXT", help="the system message")
    add("--thinking", action=argparse.BooleanOptionalAction, help="by default as the chat template has it")
    add("--temperature", type=float, default=0.7, metavar="T", help="0 is greedy (%(default)s)")
    add("--top-k", type=int, default=0, metavar="K", help="sample from this many likeliest tokens (all)")
    add("--top-p", type=float, default=1.0, metavar="P", help="then from those that make up this probability (1)")
    add("--seed", type=int, default=secrets.randbits(63), metavar="N", help="repeats a conversation")
    options = parser.parse_args(argv)
    sampling = Sampling(options.max_new_tokens, options.temperature, options.top_k, options.top_p)
    wire.Ask.of(Request(0, [], 1, sampling, (0,)))  # refuses what a server would
    configure_jax()
    engine, tokenizer = load_engine(options, 1, jax.devices()[: options.tensor * options.expert])
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="surrogateescape" if stream is sys.stdin else "backslashreplace")
    opening = [{"role": "system", "content": options.system}] if options.system else []
    history, interactive = opening, options.prompt is None and sys.stdin.isatty()
    for turn, text in enumerate(_lines(interactive) if options.prompt is None else [options.prompt]):
        if text == "/clear" and options.prompt is None:
            history = opening
            continue
        messages = [*history, {"role": "user", "content": text}]
        try:
            seed = (options.seed % 2**64, turn)
            request = chat_request(engine, tokenizer, messages, options.thinking, sampling, seed)
        except UserError as error:
            if not interactive:
                raise
            logging.warning("%s. The message was not sent; /clear starts afresh.", error)
            continue
        if reply := _stream(engine, tokenizer, request):
            history = [*messages, reply]
        elif not interactive:
            raise KeyboardInterrupt


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with suppress(ImportError):
            import_module("readline")  # gives input() editing and history
    with suppress(EOFError):
        while True:
            if line := input("> " if interactive else "").strip():
                yield line


def _stream(engine: NativeEngine, tokenizer: Renderer, request: Request) -> dict[str, str] | None:
    """Prints the reply and returns it as a message, or None if Ctrl-C ended it."""
    reply, message = Reply(request, tokenizer.decode, tokenizer.stop_ids), {"role": "assistant", "content": ""}
    last: Field | None = None
    finished: list[Completion] = []
    engine.submit([request])
    with _interruptions() as interrupted:
        while not finished and not interrupted:
            finished = engine.step(_TOKENS_AT_A_TIME)
            for field, text in reply.advance((finished or engine.running())[0].tokens, bool(finished)):
                if last not in (None, field):
                    _show(last, "\n")
                _show(last := field, text)
                message[field] = message.get(field, "") + text
    _show(last, "\n")
    if not finished:
        engine.cancel(request.id)
        return None
    if finished[0].truncated:
        logging.warning("The reply was cut off at --max-new-tokens=%d.", request.sampling.max_new_tokens)
    return message


def _show(field: Field | None, text: str) -> None:
    text = printable(text)
    if field == "reasoning_content":
        print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)
    else:
        print(text, end="", flush=True)


@contextmanager
def _interruptions() -> Iterator[list[int]]:
    """Ctrl-C waits for the step, which would otherwise lose the cache that it was given. A second acts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    previous = signal.signal(signal.SIGINT, note)
    try:
        yield received
    finally:
        signal.signal(signal.SIGINT, previous)
