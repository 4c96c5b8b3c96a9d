"""The packages that the PyTorch peers need."""

from collections.abc import Callable

from benchmarks.harness import Case, Side

_PACKAGES = {"fla": "flash-linear-attention tilelang", "causal_conv1d": "causal-conv1d", "flash_qla": "flash-qla"}


def with_fla(prepare: Callable[[], Case], *modules: str, flash_qla: bool = False) -> Side:
    """fla hands its scan to FlashQLA wherever that is installed, so each side says which of the two it times."""
    needs = ("fla", *modules, *["flash_qla"] * flash_qla)
    install = "pip install " + " ".join(_PACKAGES.get(name, name) for name in needs)
    return Side(prepare, ("torch", *needs), install, {"FLA_FLASH_QLA": str(int(flash_qla))})
