import errno
import resource

import pytest
from etils import epath

from maxqwen.storage import files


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
