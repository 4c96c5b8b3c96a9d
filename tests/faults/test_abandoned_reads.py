import asyncio
from types import SimpleNamespace

import pytest

from maxqwen.errors import UserError
from maxqwen.train.checkpoints import Checkpoints


def test_reads_that_fail_after_the_first_print_no_traceback(tmp_path, monkeypatch, caplog):
    """With the real Orbax this is a race, which test_stops.py meets only now and then."""

    async def late_read():
        try:
            await asyncio.sleep(60)
        finally:
            raise ValueError("the second array")

    async def first_read():
        raise ValueError("the first array")

    async def read_all():
        await asyncio.gather(late_read(), first_read())

    checkpoints = Checkpoints(tmp_path)
    monkeypatch.setattr(checkpoints, "record", lambda step: {"state_checksums": {}})
    monkeypatch.setattr(checkpoints, "_orbax", SimpleNamespace(restore=lambda *_: asyncio.run(read_all())))
    with pytest.raises(UserError, match=r"is damaged, in .* \(the first array\)"):
        checkpoints.restore(1, {})
    assert "Traceback" not in caplog.text

    with pytest.raises(ValueError, match="the first array"):
        asyncio.run(read_all())
    assert "the second array" in caplog.text  # Other code's are still logged.
