"""Finds out how much of a prompt a chat template will leave alone in later turns, by trying it on a made-up turn."""

import os
from collections.abc import Callable, Sequence

from maxqwen.chat.reasoning import THINK_CLOSE, THINK_OPEN, join_reasoning
from maxqwen.chat.renderer import Prompt, Renderer
from maxqwen.chat.reply import Message
from maxqwen.errors import UserError


def stable_length(
    renderer: Renderer, render: Callable[[Sequence[Message]], str], messages: Sequence[Message], prompt: Prompt
) -> int:
    """The characters of the prompt that outlast a reply and a user's message; 0 if the template only adds to it.

    They end with a control token, since text may be split into other tokens once something else follows it.
    """
    reply = join_reasoning("Why", "So")
    if prompt.reasoning_prefilled:
        reply = reply.removeprefix(THINK_OPEN).lstrip()
    elif prompt.rendered.rstrip().endswith(THINK_CLOSE):
        reply = "So"
    return _shared_length(renderer, render, messages, prompt, *renderer.sampled_turn(prompt, renderer.encode(reply)))


def stable_length_for_clients(
    renderer: Renderer, render: Callable[[Sequence[Message]], str], messages: Sequence[Message], prompt: Prompt
) -> int:
    """As `stable_length`, where the reply comes back without its reasoning, as a chat's client sends it."""
    return _shared_length(renderer, render, messages, prompt, {"role": "assistant", "content": "So"}, prompt.rendered)


def _shared_length(
    renderer: Renderer,
    render: Callable[[Sequence[Message]], str],
    messages: Sequence[Message],
    prompt: Prompt,
    message: Message,
    said: str,
) -> int:
    try:
        later = render([*messages, message, {"role": "user", "content": "?"}])
    except UserError:  # The environment may never send what the template refuses.
        return 0
    if later.startswith(said):
        return 0
    shared = os.path.commonprefix([prompt.rendered, later])  # noqa: RUF071 - These are texts, not paths.
    *before, _ = renderer.quoter.split(shared)
    return shared.rfind(before[-1]) + len(before[-1]) if before else 0


def tokens_before(renderer: Renderer, prompt: Prompt, length: int) -> int:
    """How many of the prompt's tokens spell a `stable_length`. Only the rest of the text is encoded."""
    # Behind the control token, since some vocabularies put a space at the start of a text.
    control = renderer.quoter.split(prompt.rendered[:length])[-2]
    rest = tuple(renderer.encode(control + prompt.rendered[length:]))
    return len(prompt.tokens) - len(rest) + 1 if prompt.tokens[-len(rest) :] == rest else 0
