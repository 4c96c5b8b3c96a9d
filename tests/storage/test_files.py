import errno
import resource

import pytest
from etils import epath

from maxqwen.errors import UserError
from maxqwen.storage import files
from maxqwen.train import run_folder
from maxqwen.weights.export import _publish


def test_a_write_that_finds_no_room_names_its_destination_and_keeps_the_old_file(tmp_path):
    path = epath.Path(tmp_path / "config.yml")
    path.write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError) as error:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            files.replace(path, [bytes(2000)])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (error.value.errno, error.value.filename) == (errno.EFBIG, str(path))
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("config.yml", b"old")]


def test_writers_in_one_folder_share_no_draft_and_only_an_abandoned_one_is_removed(tmp_path):
    folder = epath.Path(tmp_path)
    (folder / f".draft-{'0' * 32}").write_bytes(b"of a writer that was killed")

    def page():
        yield b"a" * 100_000
        with run_folder.exclusive(tmp_path):
            files.replace(folder / "config.yml", [b"steps: 1"])
        yield b"b"

    files.replace(folder / "report.html", page())
    contents = {each.name: each.read_bytes() for each in tmp_path.iterdir()}
    assert contents == {".lock": b"", "config.yml": b"steps: 1", "report.html": b"a" * 100_000 + b"b"}


def test_a_second_export_to_a_folder_is_refused_while_the_first_is_written(tmp_path):
    def write(draft):
        (draft / "config.json").write_text("first")
        with pytest.raises(UserError, match="another export"):
            _publish(lambda _: iter(()), tmp_path / "export", "config.json")
        yield "config.json"

    _publish(write, tmp_path / "export", "config.json")
    assert (tmp_path / "export/config.json").read_text() == "first"
