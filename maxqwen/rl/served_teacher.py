"""A teacher behind `maxqwen serve`. Only the leading host calls it, so that every host gets the same numbers."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from maxqwen.chat import Renderer
from maxqwen.config.schema import RolloutConfig
from maxqwen.data.batch import Sample
from maxqwen.distributed import hosts
from maxqwen.engine.remote import wire
from maxqwen.engine.remote.client import Client, Lost, Unfit
from maxqwen.engine.remote.pool import RETRY_SECONDS
from maxqwen.errors import Cancelled, RunError, UserError
from maxqwen.rl.episodes import Group, survivors
from maxqwen.rl.teacher import check_tokens, check_vocab_size

_log = logging.getLogger(__name__)

_CALL_BYTES = 256  # of a call's JSON beside its sequences


class TeacherFailed(RunError):
    """The teacher's server is gone, or will not score. Every host raises this at the same point."""


_SHARED_ERRORS = (UserError, TeacherFailed, Cancelled)


class ServedTeacher:
    """The server at `teacher.path`. Making one refuses a server that cannot teach this run.

    All hosts must make it and call it together.
    """

    def __init__(
        self,
        url: str,
        rollout: RolloutConfig,
        longest_sample: int,
        student: Renderer,
        vocab_size: int,
        interrupted: threading.Event,
    ) -> None:
        self._url = url
        self._rollout = rollout
        self._longest_sample = longest_sample
        self._interrupted = interrupted
        self._weights: str = _on_leader(lambda: self._meet(student, vocab_size))

    def describe(self) -> dict[str, Any]:
        """What must not change when the run resumes."""
        return {"the digest of the served teacher's weights": self._weights}

    def score(self, groups: Sequence[Group]) -> None:
        """Gives each sample that will be trained on the signal `teacher_logprobs`."""
        episodes = [episode for group in survivors(groups) for episode in group]
        scores = iter(_on_leader(lambda: self._logprobs([sample for each in episodes for sample in each.samples])))
        for episode in episodes:
            episode.samples = [
                replace(sample, signals={**sample.signals, "teacher_logprobs": next(scores)})
                for sample in episode.samples
            ]

    # The rest runs on the leading host.

    def _meet(self, student: Renderer, vocab_size: int) -> str:
        self._token = wire.read_token()
        self._server = server = self._patiently(Client.describe_scoring, UserError)
        check_vocab_size(self._url, server.vocab_size, vocab_size)
        check_tokens(self._url, server.vocabulary, student)
        if server.max_tokens < self._longest_sample:
            raise UserError(
                f"teacher.path={self._url} takes {server.max_tokens:,} tokens, less than data.max_prompt_tokens + "
                f"rollout.max_new_tokens = {self._longest_sample:,}. "
                "Start it with a higher --max-prompt-tokens or --max-new-tokens"
            )
        _log.info("Teacher: the server at %s, in %s, with the weights %s", self._url, server.dtype, server.weights)
        return server.weights

    def _logprobs(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        sequences = [wire.ToScore(tokens=each.tokens.tolist(), start=int(each.scored.argmax())) for each in samples]
        answers = [logprobs for part in self._parts(sequences) for logprobs in self._ask(part)]
        return [
            np.where(sample.scored, np.pad(logprobs, (sequence.start, 0)), 0).astype(np.float32)
            for sample, sequence, logprobs in zip(samples, sequences, answers, strict=True)
        ]

    def _parts(self, sequences: Sequence[wire.ToScore]) -> Iterator[list[wire.ToScore]]:
        """Runs of sequences that are each within the server's limits for one call."""
        part: list[wire.ToScore] = []
        size = _CALL_BYTES
        for sequence in sequences:
            own = len(sequence.model_dump_json()) + 1
            if part and (len(part) == self._server.max_sequences or size + own > self._server.max_body_bytes):
                yield part
                part = []
                size = _CALL_BYTES
            part.append(sequence)
            size += own
        if part:
            yield part

    def _ask(self, sequences: list[wire.ToScore]) -> list[list[float]]:
        call = wire.ScoreCall(sequences=sequences, temperature=self._rollout.temperature, weights=self._weights)
        answer = self._patiently(lambda client: client.score(call), TeacherFailed)
        sizes = [len(each.tokens) - each.start for each in sequences]
        if answer.weights != self._weights or list(map(len, answer.logprobs)) != sizes:
            raise TeacherFailed(f"the answer of teacher.path={self._url} does not fit the request")
        return answer.logprobs

    def _patiently[Answer](self, call: Callable[[Client], Answer], refused: type[Exception]) -> Answer:
        """Asks again while the server is down or full. If it is up and will not answer, this raises `refused`."""
        wait = self._rollout.server_wait
        deadline = None
        with closing(Client(self._url, self._token)) as client:
            while True:
                try:
                    return call(client)
                except (Lost, Unfit, wire.Refusal) as error:
                    status = error.status if isinstance(error, wire.Refusal) else None
                    if status == 409:
                        raise refused(
                            f"the weights at teacher.path={self._url} have changed since the run began: {error}. "
                            "Serve the same model there again, in the same --dtype"
                        ) from None
                    if not isinstance(error, Lost) and status not in (408, 503):
                        raise refused(f"teacher.path={self._url} cannot teach this run: {error}") from None
                    problem = str(error)
                if deadline is None:
                    _log.warning("teacher.path=%s is not ready, and will be asked again: %s", self._url, problem)
                    deadline = time.monotonic() + wait
                if time.monotonic() > deadline:
                    raise TeacherFailed(
                        f"teacher.path={self._url} was not ready for rollout.server_wait={wait:g} seconds ({problem}). "
                        "Start `maxqwen serve` there, and run the same command again"
                    )
                if self._interrupted.wait(RETRY_SECONDS):
                    raise Cancelled


def _on_leader(work: Callable[[], Any]) -> Any:
    """Every host gets what `work` gives on the leader. All raise its error too, so that they can save together."""
    outcome: dict[str, Any] = {}
    try:
        outcome["result"] = work() if hosts.leads() else None
    except _SHARED_ERRORS as error:
        outcome = {"error": _SHARED_ERRORS.index(type(error)), "message": str(error)}
    outcome = hosts.from_leader(outcome)
    if "error" in outcome:
        raise _SHARED_ERRORS[outcome["error"]](outcome["message"])
    return outcome["result"]
