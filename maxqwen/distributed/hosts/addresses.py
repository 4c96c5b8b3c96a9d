"""The one address on which each host listens: that by which the others know it."""

import ipaddress
import logging
import os
import socket

from maxqwen.errors import UserError

_log = logging.getLogger(__name__)

_BIND = "JAX_COORDINATOR_BIND_ADDRESS"  # jax's own name, for a first host that the others know by another's address
_REMEDY = f"If the first host has another address than the others use for it, set {_BIND} to its own, as address:port"


def bind_address(coordinator: str) -> tuple[str, int]:
    """Where the first host listens, given the `host:port` that the others connect to."""
    given = os.environ.get(_BIND, coordinator)
    name, _, port = given.rpartition(":")
    try:
        address = ipaddress.ip_address(socket.gethostbyname(name))
        number = int(port)
    except (OSError, ValueError) as error:
        raise UserError(f"the first host cannot listen on {given}, which is no IPv4 host:port: {error}") from None
    if address.is_unspecified:
        raise UserError(f"the first host does not listen on all interfaces, as {given} asks. Give its own address")
    return str(address), number


def checked_bind_address(coordinator: str) -> str:
    """`bind_address` as `address:port`, after a trial bind. jax crashes on an address that it cannot bind."""
    address, port = bind_address(coordinator)
    try:
        socket.create_server((address, port)).close()
    except (OSError, OverflowError) as error:
        raise UserError(f"the first host cannot listen on {address}:{port}: {error}. {_REMEDY}") from None
    # Debian and Ubuntu give a machine's own name such an address.
    name = os.environ.get(_BIND, coordinator).rpartition(":")[0]
    if ipaddress.ip_address(address).is_loopback and name not in (address, "localhost"):
        _log.warning(
            f"The name {name} resolves to {address} on this host, so hosts on other machines cannot connect. "
            f"If the run has any, set {_BIND}=ADDRESS:{port} here, with this machine's address on their network."
        )
    return f"{address}:{port}"


def own_address(coordinator: str, process: int) -> str:
    """This host's address on the network that leads to the first host."""
    if not process:
        return bind_address(coordinator)[0]
    name, _, port = coordinator.rpartition(":")
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((name, int(port)))  # This only looks the route up, and sends nothing.
        return route.getsockname()[0]
