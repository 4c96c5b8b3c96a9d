"""Where the hosts of a run listen. All of 127.0.0.0/8 is loopback, so the first host can have an address of its own."""

import json
import os
import socket
import subprocess
import sys

import pytest

from maxqwen.distributed.hosts.addresses import bind_address, checked_bind_address, own_address
from maxqwen.errors import UserError

FIRST = "127.0.0.2"
HOST = """
import json, jax, numpy, psutil
from jax.experimental import multihost_utils
from maxqwen.distributed import hosts
from maxqwen.distributed.hosts import links

seen = set()

def look():
    seen.update(each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN")

accept = links.Listener.accept
links.Listener.accept = lambda listener: look() or accept(listener)
with hosts.joined():
    assert multihost_utils.process_allgather(numpy.int32(hosts.index())).tolist() == [0, 1]
    here, there = (
        jax.NamedSharding(jax.sharding.Mesh(jax.local_devices(process)[:1], "x"), jax.P()) for process in range(2)
    )
    ones = jax.make_array_from_callback((2,), here, lambda _: numpy.ones(2, "float32"), "float32")
    jax.device_put(ones, there).block_until_ready()  # The transfer server starts with the first transfer.
    look()
    print(json.dumps([each.ip.removeprefix("::ffff:") for each in seen]))
"""


def by_hand(port, number):
    return {"JAX_COORDINATOR_ADDRESS": f"{FIRST}:{port}", "JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": str(number)}


def slurm(port, number):
    job = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": FIRST, "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}
    return job | {"SLURM_PROCID": str(number), "SLURM_LOCALID": str(number), "JAX_COORDINATOR_PORT": str(port)}


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [by_hand, slurm])
def test_every_service_listens_only_where_its_peers_are_sent(launcher):
    with socket.create_server((FIRST, 0)) as free:
        port = free.getsockname()[1]
    settings = [os.environ | {"JAX_PLATFORMS": "cpu"} | launcher(port, number) for number in range(2)]
    hosts = [subprocess.Popen([sys.executable, "-c", HOST], env=env, stdout=subprocess.PIPE) for env in settings]
    try:
        first, second = (json.loads(host.communicate(timeout=120)[0].splitlines()[-1]) for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    # The coordinator, three links, gloo and the transfer server; then the last two.
    assert set(first) == {FIRST} and len(first) >= 6
    assert set(second) == {"127.0.0.1"} and len(second) >= 2


@pytest.mark.parametrize("given", ["0.0.0.0:1234", ":1234"])
def test_all_interfaces_are_refused(given):
    with pytest.raises(UserError, match="all interfaces"):
        bind_address(given)


def test_a_first_host_known_by_anothers_address_names_its_own(monkeypatch):
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", f"{FIRST}:4321")
    assert bind_address("127.0.0.3:1234") == (FIRST, 4321)


def test_a_port_that_is_taken_is_named():
    with socket.create_server((FIRST, 0)) as taken:
        address = f"{FIRST}:{taken.getsockname()[1]}"
        with pytest.raises(UserError, match=f"cannot listen on {address}"):
            checked_bind_address(address)


@pytest.fixture
def debian_port(monkeypatch):
    """A free port, on a first host whose own name resolves as Debian's /etc/hosts has it."""
    monkeypatch.setattr(socket, "gethostbyname", lambda name: {"first": "127.0.1.1", FIRST: FIRST}[name])
    with socket.create_server(("127.0.1.1", 0)) as free:
        return free.getsockname()[1]


def test_a_name_that_resolves_to_loopback_is_named_with_the_remedy(debian_port, caplog):
    assert checked_bind_address(f"first:{debian_port}") == f"127.0.1.1:{debian_port}"
    assert "first resolves to 127.0.1.1 on this host, so hosts on other machines cannot connect" in caplog.text
    assert f"JAX_COORDINATOR_BIND_ADDRESS=ADDRESS:{debian_port}" in caplog.text


def test_the_remedy_moves_every_listener_and_ends_the_warning(debian_port, monkeypatch, caplog):
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", f"{FIRST}:{debian_port}")
    assert checked_bind_address(f"first:{debian_port}") == f"{FIRST}:{debian_port}"
    assert own_address(f"first:{debian_port}", 0) == FIRST
    assert not caplog.text
