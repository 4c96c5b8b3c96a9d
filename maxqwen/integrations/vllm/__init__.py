"""`rollout.engine=vllm`: vLLM-TPU schedules and runs the sampler. This file imports nothing of vLLM's."""

import os
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import TYPE_CHECKING

from maxqwen.errors import UserError

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from maxqwen.config.architecture import Architecture
    from maxqwen.engine import Capacity, Engine
    from maxqwen.model import Execution

VERSION = "0.32.0"
_PACKAGES = ("vllm-tpu", "tpu-inference")
_PLATFORM = "tpu"
# vLLM takes these only from the environment. In one process it has no need of the network.
_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "ERROR",
}
# Other values would choose a torch model, other mesh axes or another layout of the pages.
_REQUIRED = {"MODEL_IMPL_TYPE": "flax_nnx", "NEW_MODEL_DESIGN": "0", "USE_2D_TP": "0", "USE_BATCHED_RPA_KERNEL": "0"}


def build_engine(
    architecture: "Architecture",
    execution: "Execution",
    mesh: "Mesh",
    capacity: "Capacity",
    stop_ids: tuple[int, ...],
    decode: Callable[[Sequence[int]], str],
) -> "Engine":
    """Builds the engine, once the installed versions and the mesh are known to suit it."""
    if problem := _version_problem():
        raise UserError(f"rollout.engine=vllm needs {problem}. In a clone of maxqwen: pip install '.[vllm]'")
    _check_mesh(mesh)
    os.environ.update(_DEFAULTS | dict(os.environ) | _REQUIRED)
    from maxqwen.integrations.vllm.engine import VllmEngine

    return VllmEngine(architecture, execution, mesh, capacity, stop_ids, decode)


def register() -> None:
    """The plug-in's entry point. Every vLLM installed beside maxqwen calls it, so it leaves other versions alone."""
    if not _version_problem():
        from maxqwen.integrations.vllm.model import register_with_vllm

        register_with_vllm()


def _version_problem() -> str | None:
    for package in _PACKAGES:
        try:
            found = metadata.version(package)
        except metadata.PackageNotFoundError:
            return f"{package} {VERSION}, which is not installed"
        if found != VERSION:
            return f"{package} {VERSION} exactly, since it builds on private parts of it; this is {found}"
    return None


def _check_mesh(mesh: "Mesh") -> None:
    for axis in ("fsdp", "expert"):
        if mesh.shape[axis] > 1:
            raise UserError(
                f"rollout.engine=vllm cannot use rollout.mesh.{axis}={mesh.shape[axis]}; "
                "split the model, experts included, with rollout.mesh.tensor"
            )
    if (platform := mesh.devices.flat[0].platform) != _PLATFORM:
        raise UserError(f"rollout.engine=vllm needs a TPU, and this is a {platform.upper()}; use rollout.engine=native")
