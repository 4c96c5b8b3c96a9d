from contextlib import ExitStack, closing

import pytest

from tests.serve.servers import TOKEN, Served


@pytest.fixture
def closed_after():
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


@pytest.fixture
def serve(closed_after, monkeypatch):
    monkeypatch.setenv("MAXQWEN_TOKEN", TOKEN)
    return lambda *arguments, **options: closed_after(Served(*arguments, **options))


@pytest.fixture(scope="module")
def server():
    """For tests that leave its weights alone."""
    with closing(Served()) as served:
        yield served
