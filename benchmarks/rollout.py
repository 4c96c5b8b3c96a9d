"""The rollout engine on episodes of many turns, against reading and sampling as many tokens with hardly a pause."""

from functools import partial
from typing import Any

from benchmarks.engines import forget, logprob_error, random_engine, random_tokens
from benchmarks.harness import Case, Row, Side
from benchmarks.models import QWEN35_0_8B

_PROMPT = 128


def play(config: dict[str, Any], episodes: int, turns: list[tuple[int, int]]) -> Case:
    """Each turn appends that many tokens to the history, and then samples that many. No episode waits for another."""
    from maxqwen.engine import Request, Sampling

    longest = sum(map(sum, turns))
    engine = random_engine(config, episodes, longest, max(new for _, new in turns), episodes=episodes)
    additions = [
        [random_tokens(engine, size, n, turn) for turn, (size, _) in enumerate(turns)] for n in range(episodes)
    ]
    notes: dict[str, float] = {}

    def run() -> Any:
        forget(engine)
        asked = {}

        def submit(episode: int, turn: int, history: list[int], version: int | None) -> None:
            number = episode * len(turns) + turn
            prompt = history + additions[episode][turn]
            caching: dict[str, Any] = {"resumable": turn + 1 < len(turns), "oldest_version": version}
            asked[number] = Request(number, prompt, 1, Sampling(turns[turn][1]), (number,), **caching)
            engine.submit([asked[number]])

        for episode in range(episodes):
            submit(episode, 0, [], None)
        while asked:
            for completion in engine.step():
                request = asked.pop(completion.request_id)
                episode, turn = divmod(request.id, len(turns))
                if request.resumable:
                    submit(episode, turn + 1, request.prompt + completion.tokens, completion.version)
                if turn == 1:
                    resumed = request.prompt, completion
        return resumed

    def error(resumed: Any) -> float:
        notes.update(engine.metrics())
        return logprob_error(engine, *resumed)

    return Case(run, error, notes)


def _at_once(config: dict[str, Any], episodes: int, turns: list[tuple[int, int]]) -> Case:
    """Every prompt is read before any is continued, so that all decode steps are full."""
    from maxqwen.engine import native

    native.MOST_PREFILL_CALLS = 10_000  # Each side has a process of its own.
    return play(config, episodes, turns)


_TURNS = [(_PROMPT, 64), *[(450, 64)] * 15]
# Half of the reading comes before the sampling and half after, so that the mean context is the same.
_AT_ONCE = [(_PROMPT + 15 * 225, 16 * 64 - 16), (15 * 225, 16)]
ROWS = {
    "turns": Row(
        "0.8B, 64 episodes of 16 turns of 64 tokens, with results of 450",
        Side(partial(play, QWEN35_0_8B, 64, _TURNS)),
        {"at once": Side(partial(_at_once, QWEN35_0_8B, 64, _AT_ONCE))},
        tolerance=0.03,
        tokens=64 * 16 * 64,
    ),
}
