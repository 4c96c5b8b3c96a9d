"""What SFT keeps on each device. Activations come on top, so a refusal here is certain."""

from jax.sharding import Mesh

from maxqwen.config.schema import Config, RLConfig
from maxqwen.distributed.devices import GIB, available_bytes
from maxqwen.errors import UserError
from maxqwen.model import Model
from maxqwen.train import memory


def resident_bytes(model: Model, config: Config, mesh: Mesh) -> memory.Bytes:
    # The trainer's part alone, and none of the copies that settings for RL would add.
    without_rl = config.model_copy(update={"rl": RLConfig()})
    return +memory.resident_bytes(model, without_rl, mesh.abstract_mesh, mesh.abstract_mesh)[0]


def summary(needs: memory.Bytes, mesh: Mesh) -> str:
    parts = ", ".join(f"{name} {size / GIB:,.2f}" for name, size in needs.items())
    available = available_bytes(mesh) / GIB
    return f"{needs.total() / GIB:,.2f} GiB ({parts}) on each device, which has {available:,.1f} GiB"


def check_fits(model: Model, config: Config, mesh: Mesh) -> None:
    needs = resident_bytes(model, config, mesh)
    if needs.total() > available_bytes(mesh):
        raise UserError(
            f"{config.model.path} ({memory.parameter_count(model) / 1e9:.2f}B parameters) needs at least "
            f"{summary(needs, mesh)}. Try more devices or another mesh, or a smaller model"
        )
