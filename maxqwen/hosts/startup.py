"""Starts `jax.distributed` where the environment says that this process is one of several."""

import os
import socket

import jax
from absl import logging
from jax._src import cloud_tpu_init

from maxqwen.errors import RunError, UserError

_BY_HAND = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
_LAUNCHERS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")


def start_distributed() -> bool:
    """Whether there are other processes. Call before the first use of a device."""
    platforms = jax.config.jax_platforms or "tpu"
    # Under Pathways, one controller drives every host.
    if "proxy" in platforms:
        return False
    launched = any(int(os.environ.get(name, 1)) > 1 for name in _LAUNCHERS)
    if not launched and any(name in os.environ for name in _BY_HAND):
        options = _options_by_hand()
    elif launched or (cloud_tpu_init.running_in_cloud_tpu_vm and "tpu" in platforms):
        options = {}
    else:
        return False
    # jax's own handler would take SIGTERM from the run, which saves on it.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(**options)
    except ValueError as error:
        if options or launched:
            raise UserError(f"jax could not find the run's other hosts: {error}") from None
        return False  # A TPU host that belongs to no cluster.
    except jax.errors.JaxRuntimeError as error:
        raise RunError(f"the run's hosts could not reach one another: {str(error).splitlines()[0]}") from None
    logging.info("Host %d of %d", jax.process_index(), jax.process_count())
    return jax.process_count() > 1


def _options_by_hand() -> dict:
    address, processes, process = (os.environ.get(name, "") for name in _BY_HAND)
    host, _, port = address.rpartition(":")
    if not (host and port.isdigit() and processes.isdigit() and process.isdigit() and int(process) < int(processes)):
        raise UserError(
            "on several hosts, set JAX_COORDINATOR_ADDRESS (the first one's host:port), JAX_NUM_PROCESSES and "
            f"JAX_PROCESS_ID (from 0). They are {address!r}, {processes!r} and {process!r}"
        )
    options = {"coordinator_address": address, "num_processes": int(processes), "process_id": int(process)}
    if host in ("127.0.0.1", "localhost"):
        options["coordinator_bind_address"] = address
        # CPU devices have no link of their own for weights to reach a sampler on another process.
        if jax.config.jax_platforms == "cpu":
            with socket.create_server(("127.0.0.1", 0)) as free:  # jax would tell the others "port 0"
                jax.config.update("jax_cross_host_transfer_socket_address", f"127.0.0.1:{free.getsockname()[1]}")
            jax.config.update("jax_cross_host_transport_addresses", "127.0.0.1:0")
    return options | {"cluster_detection_method": "deactivate"}
