import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from maxqwen.errors import UserError
from maxqwen.train.checkpoints import Checkpoints
from tests.models import mesh_of

# Step 1 is saved whole; then the process meets its fault while it saves step 2.
SAVE_TWICE = """
import os, pathlib, resource, signal, sys, threading, time
import jax, numpy as np
from maxqwen.train.checkpoints import Checkpoints
from maxqwen.cli.command import run_command

folder = pathlib.Path(sys.argv[1])
checkpoints = Checkpoints(folder)
checkpoints.save(1, {"weights": jax.numpy.arange(16.0)}, {"seed": 1}, keep=1)

def kill_when_writing():
    while not any(folder.glob("checkpoints/2*/*")):
        time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGKILL)

if sys.argv[2] == "kill":
    threading.Thread(target=kill_when_writing).start()
else:
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
run_command(lambda: checkpoints.save(2, {"weights": jax.device_put(np.random.rand(2**24))}, {}, keep=1))
"""


def shapes(**axes):
    return {"weights": jax.ShapeDtypeStruct((16,), np.float32, sharding=NamedSharding(mesh_of(**axes), P("fsdp")))}


@pytest.mark.parametrize(("fault", "code", "message"), [("kill", -9, ""), ("write error", 1, "could not be written")])
def test_a_failed_save_is_noticed_and_leaves_the_last_one_whole(tmp_path, fault, code, message):
    result = subprocess.run([sys.executable, "-c", SAVE_TWICE, tmp_path, fault], capture_output=True, text=True)
    assert result.returncode == code and message in result.stderr, result.stderr
    checkpoints = Checkpoints(tmp_path)
    assert checkpoints.steps == [1] and checkpoints.record(1)["seed"] == 1
    state = checkpoints.restore(1, shapes(fsdp=4))
    np.testing.assert_array_equal(state["weights"], np.arange(16))
    assert len(state["weights"].devices()) == 4
    checkpoints.remove_unfinished()
    checkpoints.save(2, state, {}, keep=1)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["2"]


def test_a_damaged_or_newer_checkpoint_is_named(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(1, {"weights": jax.numpy.arange(16.0)}, {}, keep=1)
    for file in (tmp_path / "checkpoints/1/state").rglob("d/*"):
        file.write_bytes(file.read_bytes()[:5])
    with pytest.raises(UserError, match="checkpoints/1 is damaged"):
        checkpoints.restore(1, shapes())
    (tmp_path / "checkpoints/1/run/metadata").write_text('{"format": 2}')
    with pytest.raises(UserError, match="has format 2"):
        checkpoints.record(1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_damage_to_any_file_is_named_or_does_no_harm(tmp_path, dtype):
    values = np.random.default_rng(0).random(4096, np.float32)  # Too many to be kept inside tensorstore's index.
    shape = jax.ShapeDtypeStruct(values.shape, dtype, sharding=NamedSharding(mesh_of(fsdp=2), P("fsdp")))
    for step in (1, 2):
        Checkpoints(tmp_path).save(step, {"weights": {"a.b": jax.numpy.asarray(values)}}, {}, keep=2)
    messages = []
    for file in [path for path in (tmp_path / "checkpoints/2").rglob("*") if path.is_file()]:
        whole, middle = file.read_bytes(), file.stat().st_size // 2
        for damaged in (None, b"", whole[:middle], bytes(byte ^ (at == middle) for at, byte in enumerate(whole))):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            try:
                restored = Checkpoints(tmp_path).restore(2, {"weights": {"a.b": shape}})["weights"]["a.b"]
                np.testing.assert_array_equal(restored, values.astype(dtype), strict=True)
                assert restored.sharding == shape.sharding
            except UserError as error:
                assert str(file) in str(error) and "\n" not in str(error)
                messages.append(str(error))
        file.write_bytes(whole)
    assert all("checkpoints/2 is damaged" in each and "continue from step 1" in each for each in messages)
    assert any("weights/a.b does not match its checksum" in message for message in messages)
