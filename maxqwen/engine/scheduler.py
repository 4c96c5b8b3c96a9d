"""The native engine's host side: which sequence is in which slot, and when it is finished."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt32

from maxqwen.chat.reasoning import split_reasoning
from maxqwen.engine import Completion, Request

Decode = Callable[[Sequence[int]], str]


class SlotTable(NamedTuple):
    """What the decode program needs to know of each slot, besides its cache."""

    tokens: Int[Any, " slots"]  # the next input, which is not in the cache yet
    positions: Int[Any, " slots"]
    budgets: Int[Any, " slots"]  # tokens still allowed; 0 for a free slot
    seeds: UInt32[Any, "slots 2"]
    temperature: Float[Any, " slots"]
    top_k: Int[Any, " slots"]
    top_p: Float[Any, " slots"]


class Scheduler:
    """Assigns waiting requests to free slots, and builds each slot's completion from the decoded tokens."""

    def __init__(self, slots: int, stop_ids: Sequence[int], decode: Decode) -> None:
        self._slots = slots
        self._stop_ids = stop_ids
        self._decode = decode
        self._waiting: deque[tuple[Request, range]] = deque()
        self.running: dict[int, tuple[Request, Completion]] = {}
        self._seeds = np.zeros((slots, 2), np.uint32)

    def submit(self, request: Request) -> None:
        """Queues a request. One with more samples than there are slots is split into several groups."""
        for start in range(0, request.samples, self._slots):
            self._waiting.append((request, range(request.samples)[start : start + self._slots]))

    def cancel(self, request_id: int) -> None:
        """Drops a request's waiting and running samples."""
        self._waiting = deque(group for group in self._waiting if group[0].id != request_id)
        self.running = {slot: held for slot, held in self.running.items() if held[0].id != request_id}

    def admit(self, most: int, version: int) -> list[tuple[Request, list[int]]]:
        """Up to `most` waiting groups with the slots that they now hold. A group waits until it fits whole."""
        free = [slot for slot in range(self._slots) if slot not in self.running]
        admitted: list[tuple[Request, list[int]]] = []
        while self._waiting and len(admitted) < most and len(self._waiting[0][1]) <= len(free):
            request, indices = self._waiting.popleft()
            slots = free[: len(indices)]
            free = free[len(indices) :]
            for slot, index in zip(slots, indices, strict=True):
                self.running[slot] = request, Completion(request.id, index, version)
                self._seeds[slot] = sample_seed(request, index)
            admitted.append((request, slots))
        return admitted

    def record_prompt(self, slots: list[int], experts: np.ndarray) -> None:
        """Notes the experts of a prompt's tokens in each completion that continues it."""
        for slot in slots:
            self.running[slot][1].experts.append(experts)

    def table(self) -> SlotTable:
        """The decode program's input for the sequences that are running now."""
        tokens, positions, budgets, top_k = np.zeros((4, self._slots), np.int32)
        temperature, top_p = np.ones((2, self._slots), np.float32)
        for slot, (request, completion) in self.running.items():
            sampling = request.sampling
            sampled = len(completion.tokens)
            tokens[slot] = (completion.tokens or request.prompt)[-1]
            positions[slot] = len(request.prompt) + sampled - 1
            budgets[slot] = sampling.max_new_tokens - sampled
            temperature[slot] = sampling.temperature
            top_k[slot] = sampling.top_k
            top_p[slot] = sampling.top_p
        return SlotTable(tokens, positions, budgets, self._seeds.copy(), temperature, top_k, top_p)

    def record(
        self, tokens: np.ndarray, logprobs: np.ndarray, counts: np.ndarray, experts: np.ndarray | None
    ) -> list[Completion]:
        """Takes in a burst of tokens, frees the slots that finished and returns their completions."""
        finished = []
        for slot, (request, completion) in list(self.running.items()):
            before = len(completion.tokens)
            completion.tokens += tokens[slot, : counts[slot]].tolist()
            completion.logprobs += logprobs[slot, : counts[slot]].tolist()
            end = end_of_stop_string(completion.tokens, before, request, self._decode)
            if experts is not None:
                completion.experts.append(experts[slot, : end - before if end else counts[slot]])
            if end:
                del completion.tokens[end:], completion.logprobs[end:]
            elif completion.tokens[-1] not in self._stop_ids:
                if len(completion.tokens) < request.sampling.max_new_tokens:
                    continue
                completion.truncated = True
            finished.append(self.running.pop(slot)[1])
        return finished


def sample_seed(request: Request, index: int) -> np.ndarray:
    """The random key of one of a request's samples, as two 32-bit words."""
    return np.random.SeedSequence(request.seed, spawn_key=(index,)).generate_state(2)


def end_of_stop_string(tokens: list[int], checked: int, request: Request, decode: Decode) -> int | None:
    """The fewest tokens, more than `checked`, whose last completes a stop string outside reasoning."""
    if not (stops := request.sampling.stop):
        return None
    # A token is at least a byte. One more, because some tokenizers drop the space that starts a text.
    start = max(0, checked - max(len(stop.encode()) for stop in stops) - 1)

    def hits(end: int) -> int:
        text = decode(tokens[start:end])
        return sum(text.count(stop) for stop in stops)

    if hits(len(tokens)):
        for end in range(checked + 1, len(tokens) + 1):
            if hits(end) > hits(end - 1):
                _, after = split_reasoning(decode(tokens[:end]), request.reasoning_prefilled)
                if after is not None:
                    return end
    return None
