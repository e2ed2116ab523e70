"""Two hosts on one machine: network namespaces that reach only each other. Each one's name is loopback to itself."""

import os
import shutil
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.launching import start

NAMES = ["node01", "node02"]
IPV4, IPV6 = ["10.213.0.1", "10.213.0.2"], ["fd13::1", "fd13::2"]


@dataclass
class Host:
    name: str
    namespace: str
    hosts_file: Path

    def start(self, command, **environment):
        enter = ["ip", "netns", "exec", self.namespace, "unshare", "--uts", "sh", "-ec"]
        # `ip netns exec` gives the command mounts of its own.
        become = f'hostname {self.name}; mount --bind "$0" /etc/hosts; exec "$@"'
        return start([*enter, become, self.hosts_file, *command], **{"GLOO_SOCKET_IFNAME": ""} | environment)


def ip(words):
    return subprocess.run(["ip", *words.split()], check=True, capture_output=True, text=True).stdout


def remove(namespace):
    for pid in ip(f"netns pids {namespace}").split():
        with suppress(psutil.NoSuchProcess):
            psutil.Process(int(pid)).kill()
    ip(f"netns delete {namespace}")


@contextmanager
def two_hosts(folder):
    """They share `four0` and `four1` for IPv4, and `six0` and `six1` for IPv6. `idle` comes first and leads nowhere."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    hosts = [Host(name, f"dist-pref-{uuid.uuid4().hex[:8]}", folder / f"{name}.hosts") for name in NAMES]
    with ExitStack() as stack:
        for host in hosts:
            try:
                ip(f"netns add {host.namespace}")
            except subprocess.CalledProcessError as error:
                pytest.skip(f"cannot make a network namespace: {error.stderr}")
            stack.callback(remove, host.namespace)
            ip(f"-n {host.namespace} link add idle type veth peer name unused")
        for link in ("four", "six"):
            ip(f"-n {hosts[0].namespace} link add {link}0 type veth peer name {link}1 netns {hosts[1].namespace}")
        for index, host in enumerate(hosts):
            ip(f"-n {host.namespace} address add 10.214.{index}.1/24 dev idle")
            ip(f"-n {host.namespace} address add {IPV4[index]}/24 dev four{index}")
            ip(f"-n {host.namespace} address add {IPV6[index]}/64 dev six{index} nodad")
            for link in ("lo", "idle", f"four{index}", f"six{index}"):
                ip(f"-n {host.namespace} link set {link} up")
            host.hosts_file.write_text(
                f"127.0.0.1 localhost\n127.0.1.1 {host.name}\n{IPV4[1 - index]} {NAMES[1 - index]}\n"
            )
        yield hosts
