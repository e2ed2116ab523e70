"""Chooses gloo's network interface. Left alone, gloo listens where the host's name resolves: often on loopback."""

import ipaddress
import os
import socket
from contextlib import suppress

import psutil
import torch.distributed as dist

_SETTING = "GLOO_SOCKET_IFNAME"


def choose_interface(store: dist.Store, rank: int, size: int) -> None:
    """All ranks call this. Gloo reads the setting anew for each group, so it also holds for those made later."""
    server = store
    while isinstance(server, dist.PrefixStore):
        server = server.underlying_store
    if size == 1 or not isinstance(server, dist.TCPStore):
        return
    own = _address_towards(server.host)  # MASTER_ADDR, or the host in a caller's init_method
    store.set(f"dist_pref/address/{rank}", own)
    if os.environ.get(_SETTING):
        return
    if _is_loopback(own):  # this is the first node, and only the others know the way to it
        addresses = map(bytes.decode, store.multi_get([f"dist_pref/address/{other}" for other in range(size)]))
        remote = next((address for address in addresses if not _is_loopback(address)), None)
        if remote is None:
            return
        own = _address_towards(remote)
    interface = _interface_with(own)
    # Given an interface, gloo takes its first address. A name that leads there says which of several is meant.
    if interface and interface != _interface_of_host_name():
        os.environ[_SETTING] = interface


def _address_towards(host: str) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # looks up the route, and sends nothing
        return socket.getnameinfo(probe.getsockname(), socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)[0]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _interface_with(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)


def _interface_of_host_name() -> str | None:
    with suppress(socket.gaierror):
        return _interface_with(str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]))
    return None
