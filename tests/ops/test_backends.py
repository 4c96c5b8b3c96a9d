from dataclasses import replace

import pytest

from maxqwen.ops.backends import chosen_backends, describe_backends
from tests.kernels.backends import targeting
from tests.models import shapes_of


@pytest.mark.parametrize(("kind", "backend"), [("NVIDIA H200", "gpu"), ("NVIDIA A100-SXM4-80GB", "xla")])
def test_the_log_says_when_a_gpu_gets_no_kernels(kind, backend):
    with targeting("cuda", kind):
        line = describe_backends(chosen_backends(shapes_of("moe").architecture, "bfloat16", "auto"))
    assert f"grouped matmul: {backend}" in line and f"GDN scan: {backend}" in line
    assert (f"{kind} runs slower" in line) == (backend == "xla")


@pytest.mark.parametrize(("head_size", "backend"), [(256, "gpu"), (96, "xla")])
def test_the_log_says_which_heads_get_the_paged_kernel(head_size, backend):
    architecture = shapes_of("moe").architecture
    architecture = replace(architecture, attention=replace(architecture.attention, head_size=head_size))
    with targeting():
        assert f"paged attention: {backend}" in describe_backends(chosen_backends(architecture, "bfloat16", "auto"))


def test_a_hopper_card_can_run_what_other_gpus_get(monkeypatch):
    monkeypatch.setenv("MAXQWEN_NO_HOPPER", "1")
    monkeypatch.setattr("kernels_pallas.attention.gpu.works_here", lambda head_size: True)
    with targeting():
        chosen = chosen_backends(shapes_of("moe").architecture, "bfloat16", "auto")
    assert chosen.pop("attention") == "gpu" and set(chosen.values()) == {"xla"}
