"""Two hosts on one Linux machine: network namespaces joined by a veth pair."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

_INTERFACE = "wire"
_ADDRESSES = ("10.0.0.1", "10.0.0.2")
_FIRST_PORT = 29500


class HostsUnavailable(RuntimeError):
    """This machine cannot make network namespaces."""


@dataclass
class Hosts:
    namespaces: tuple[str, str]
    launchers: list[subprocess.Popen[Any]] = field(default_factory=list)

    def torchrun(self, arguments: list[str], **popen: Any) -> list[subprocess.Popen[Any]]:
        """Starts one rank on each host. `arguments` are the script and its own."""
        port = _FIRST_PORT + len(self.launchers)
        environment = {"OMP_NUM_THREADS": "1", **popen.pop("env", os.environ)}
        environment["GLOO_SOCKET_IFNAME"] = _INTERFACE
        for node, namespace in enumerate(self.namespaces):
            options = (
                f"--nnodes 2 --nproc-per-node 1 --node-rank {node} --local-addr {_ADDRESSES[node]} "
                f"--master-addr {_ADDRESSES[0]} --master-port {port}"
            )
            launch = [sys.executable, "-m", "torch.distributed.run", *options.split(), *arguments]
            command = ["ip", "netns", "exec", namespace, *launch]
            self.launchers.append(subprocess.Popen(command, env=environment, **popen))
        return self.launchers[-2:]

    def cut(self) -> None:
        """As when a cable is pulled: no connection is closed, and nothing arrives."""
        _run(f"ip -n {self.namespaces[1]} link set {_INTERFACE} down")


@contextlib.contextmanager
def two_hosts(rate: str | None = None) -> Iterator[Hosts]:
    """`rate`, such as "1gbit", limits each direction. Leaving ends all that runs on the hosts."""
    if sys.platform != "linux" or not (shutil.which("ip") and shutil.which("tc")):
        raise HostsUnavailable("two hosts need Linux, and `ip` and `tc` from iproute2.")
    if os.geteuid() != 0:
        raise HostsUnavailable("making network namespaces needs root. Run this with sudo.")
    stem = f"lazyreduce-{secrets.token_hex(4)}"
    first, second = namespaces = (f"{stem}-0", f"{stem}-1")
    hosts = Hosts(namespaces)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(lambda: [launcher.wait() for launcher in hosts.launchers])
        for namespace in namespaces:
            _run(f"ip netns add {namespace}")
            cleanup.callback(_remove, namespace)
        cleanup.callback(lambda: [launcher.kill() for launcher in hosts.launchers])
        _run(f"ip -n {first} link add {_INTERFACE} type veth peer {_INTERFACE} netns {second}")
        for namespace, address in zip(namespaces, _ADDRESSES):
            _run(f"ip -n {namespace} address add {address}/24 dev {_INTERFACE}")
            _run(f"ip -n {namespace} link set lo up")
            _run(f"ip -n {namespace} link set {_INTERFACE} up")
            if rate is not None:
                shape = f"tbf rate {rate} burst 256kb latency 50ms"
                _run(f"tc -n {namespace} qdisc add dev {_INTERFACE} root {shape}")
        yield hosts


def _remove(namespace: str) -> None:
    # torchrun puts each rank in a session of its own, so the namespace is the way to find them.
    for pid in _run(f"ip netns pids {namespace}").split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    _run(f"ip netns delete {namespace}")


def _run(command: str) -> str:
    result = subprocess.run(command.split(), capture_output=True, text=True)
    if result.returncode:
        raise HostsUnavailable(f"`{command}` failed: {result.stderr.strip()}")
    return result.stdout
