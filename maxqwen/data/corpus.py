"""A set of conversations that may be larger than memory, and can be read in any order."""

import array
import hashlib
import itertools
import json
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator

import numpy as np
from etils import epath

from maxqwen.data import tables
from maxqwen.data.conversations import ChatColumns, Conversation
from maxqwen.data.location import locate
from maxqwen.distributed import hosts
from maxqwen.errors import UserError
from maxqwen.storage import files

_MAX_ROW_CHARS = 64_000_000


class Corpus:
    """One pass checks each row's form and copies it to a temporary file. Memory keeps 16 bytes a row."""

    def __init__(
        self, spec: str, columns: ChatColumns, *, split: str, revision: str | None = None, limit: int | None = None
    ) -> None:
        self.spec = spec
        self.name, self.commit, sources = locate(spec, split, revision)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets, self._hashes = array.array("q", [0]), array.array("Q")
        with files.writing(tempfile.gettempdir()):
            for conversation in itertools.islice(_conversations(sources, columns), limit):
                self._append(conversation)
            self._file.flush()
        if not len(self):
            raise UserError(f"{spec} holds no conversations")
        content = f"{len(self)} conversations ({self.digest(range(len(self))).hex()[:12]})"
        hosts.check_same({spec: content}, "Give each the same file or revision")

    def _append(self, conversation: Conversation) -> None:
        try:
            content = json.dumps(conversation[1:], ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError:
            raise UserError(f"{conversation.origin}: the row holds half of a Unicode surrogate pair") from None
        size = self._file.write(json.dumps(conversation.origin).encode() + b"\n" + content)
        self._offsets.append(self._offsets[-1] + size)
        self._hashes.append(int.from_bytes(hashlib.sha256(content).digest()[:8]))

    def __len__(self) -> int:
        return len(self._hashes)

    def __getitem__(self, index: int) -> Conversation:
        start, end = self._offsets[index], self._offsets[index + 1]
        origin, content = os.pread(self._file.fileno(), end - start, start).split(b"\n")
        return Conversation(json.loads(origin), *json.loads(content))

    def sizes(self) -> np.ndarray:
        """Of each conversation, in bytes."""
        return np.diff(self._offsets)

    def digest(self, indices: Iterable[int]) -> bytes:
        """Of these conversations in this order. Moving the file keeps it."""
        return hashlib.sha256(array.array("Q", (self._hashes[index] for index in indices))).digest()


def _conversations(sources: dict[str, epath.Path], columns: ChatColumns) -> Iterator[Conversation]:
    for filename, path in sources.items():
        for row in tables.stream_rows(path, filename, columns.are_in, _MAX_ROW_CHARS):
            yield columns.read(row)
