import jax
import pytest

from maxqwen.config.architecture import read_architecture
from maxqwen.config.schema import MeshConfig, RolloutMeshConfig
from maxqwen.distributed.mesh import TRAINER_RULES, build_mesh, check_divides, pad_to_batch_shards, split_devices
from maxqwen.errors import UserError
from tests.models import GOLDENS, mesh_of


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        (MeshConfig(), (1, 8, 1, 1, 1)),
        (MeshConfig(expert=2, tensor=2), (1, 2, 2, 1, 2)),
        (MeshConfig(data=-1, tensor=2), (4, 1, 1, 1, 2)),
        (MeshConfig(context=-1, expert=2), (1, 1, 2, 4, 1)),
        (RolloutMeshConfig(tensor=4), (2, 1, 1, 1, 4)),
        (RolloutMeshConfig(tensor=-1), (1, 1, 1, 1, 8)),
    ],
)
def test_the_open_axis_takes_the_remaining_devices(config, shape):
    assert build_mesh(config, jax.devices()).devices.shape == shape


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (MeshConfig(tensor=3), "mesh.tensor=3 cannot be laid over 8"),
        (MeshConfig(tensor=16), "mesh.tensor=16 cannot be laid over 8"),
        (MeshConfig(fsdp=2), "mesh.fsdp=2 cannot be laid over 8"),
        (MeshConfig(data=-1, tensor=-1), "only one axis"),
    ],
)
def test_a_mesh_that_misses_the_device_count_names_its_keys(config, message):
    with pytest.raises(UserError, match=message):
        build_mesh(config, jax.devices())


@pytest.mark.parametrize(
    ("name", "axes", "message"),
    [
        ("moe", {"tensor": 8}, r"mesh.tensor=8 does not divide the model's attention heads \(4\)"),
        ("moe", {"fsdp": 3}, r"mesh.fsdp=3 does not divide the model's hidden size \(16\)"),
        ("dense_vision", {"tensor": 2}, "GDN value heads"),
        ("dense", {"expert": 2}, "mesh.expert=2, but this model has no experts"),
    ],
)
def test_a_sharding_that_does_not_divide_names_its_key(name, axes, message):
    with pytest.raises(UserError, match=message):
        check_divides(read_architecture(GOLDENS / name / "config.json"), mesh_of(**axes), TRAINER_RULES)


def test_devices_split_into_whole_parts():
    assert split_devices(range(8), 0.25) == (range(6), range(6, 8))
    assert split_devices(range(6), 0.33) == (range(4), range(4, 6))
    for count, fraction in ((1, 0.5), (8, 0.3)):
        with pytest.raises(UserError, match=r"rollout\.device_fraction"):
            split_devices(range(count), fraction)


def test_padding_a_batch_is_logged(caplog):
    with caplog.at_level("INFO", "maxqwen"):
        assert pad_to_batch_shards(3, mesh_of(data=2, expert=2, tensor=2), "rollout.slots") == 4
    assert "rollout.slots: padded from 3 to 4" in caplog.text
