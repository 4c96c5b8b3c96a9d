"""Counts the work of reading a file, which unlike its time is the same on a busy machine."""

import contextlib
import cProfile
import types

import pytest

from maxqwen.storage import files


@contextlib.contextmanager
def counting_work():
    """`calls` are to any function. `characters` are those of a file's text that single calls sliced or counted in."""
    work, decode = types.SimpleNamespace(calls=0, characters=0), files.decode_text

    class Text(str):
        def __getitem__(self, part):
            work.characters += len(found := super().__getitem__(part))
            return found

        def count(self, wanted, start=None, end=None):
            return self[start:end].count(wanted)

    with pytest.MonkeyPatch.context() as patch, cProfile.Profile() as profile:
        patch.setattr(files, "decode_text", lambda *arguments: Text(decode(*arguments)))
        yield work
    work.calls = sum(entry.callcount for entry in profile.getstats())
