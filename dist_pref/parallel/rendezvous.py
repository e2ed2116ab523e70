"""How the processes of a launch find each other, after a restart too, and which network interface gloo uses."""

import ipaddress
import os
import resource
import socket
import time
import uuid
from contextlib import suppress
from datetime import timedelta

import psutil
import torch.distributed as dist

from dist_pref.errors import UsageError

_SETTING = "GLOO_SOCKET_IFNAME"
_OPEN_FILES = 2**16


def allow_many_sockets() -> None:
    """Raises the limit on open files. Each gloo group has a socket to every rank, so 1,024 serve only 340 ranks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        with suppress(OSError, ValueError):  # macOS has a lower limit than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < _OPEN_FILES else _OPEN_FILES, hard))


def meet(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """Returns the launcher's store, this process's rank, and the number of processes."""
    if "RANK" not in os.environ:
        return dist.HashStore(), 0, 1
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    # torchrun's store outlives a restart, with the dead processes' addresses in it.
    return dist.PrefixStore(_name_of_attempt(store, rank, size, timeout), store), rank, size


def _name_of_attempt(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """Returns a name that all ranks of this attempt share. A restart count would not do: each node has its own.

    Rank 0 picks the name. Each other rank asks under a random key, so it cannot read an earlier attempt's answer.
    """
    word, deadline = uuid.uuid4().hex, time.monotonic() + timeout.total_seconds()
    if rank:
        store.set(f"asks/{rank}", word)
        word = store.get(f"answer/{word}").decode()
        store.set(f"{word}/heard/{rank}", "")
        return word
    waiting = set(range(1, size))
    while waiting := {other for other in waiting if not store.check([f"{word}/heard/{other}"])}:
        if time.monotonic() > deadline:
            raise UsageError(f"Rank {min(waiting)} did not join within ddp_timeout; see its node's log.")
        for key in (f"asks/{other}" for other in waiting):
            if store.check([key]):
                store.set(f"answer/{store.get(key).decode()}", word)
        time.sleep(0.02)
    return word


def choose_interface(store: dist.Store, rank: int, size: int) -> None:
    """Tells gloo to use the network interface that leads to the other nodes. Every rank must call it.

    By default gloo listens on the address of the host's name, which is often loopback. Gloo reads the setting again for
    each group, so it also holds for groups that are made later.
    """
    server = store
    while isinstance(server, dist.PrefixStore):
        server = server.underlying_store
    if size == 1 or not isinstance(server, dist.TCPStore):
        return
    own = _address_towards(server.host)  # MASTER_ADDR, or the host in a caller's init_method
    store.set(f"dist_pref/address/{rank}", own)
    if os.environ.get(_SETTING):
        return
    if _is_loopback(own):  # this node has the store, so it takes its route to another node instead
        addresses = map(bytes.decode, store.multi_get([f"dist_pref/address/{other}" for other in range(size)]))
        remote = next((address for address in addresses if not _is_loopback(address)), None)
        if remote is None:
            return
        own = _address_towards(remote)
    interface = _interface_with(own)
    # Gloo takes an interface's first address. If the host's name is on this interface, its address is the better one.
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
