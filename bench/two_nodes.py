"""Two nodes on one machine: network namespaces that reach nothing but each other, over a veth pair.

Both end with the process that made them, so nothing is left to clean up.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ADDRESSES = ["10.0.0.1", "10.0.0.2"]
DEVICE = "wire"  # Its name on each node.
INSIDE = "TPLOAD_BENCH_IS_FIRST_NODE"
ENVIRONMENT = {
    "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


def become_first_node() -> None:
    """Starts this program again in namespaces of its own, where any user is root."""
    if INSIDE not in os.environ:
        as_root = ["--map-root-user"] if os.geteuid() != 0 else []
        command = ["unshare", *as_root, "--net", "--uts", sys.executable, *sys.argv]
        os.execvpe(command[0], command, os.environ | ENVIRONMENT | {INSIDE: "1"})


@dataclass(frozen=True)
class TwoNodes:
    second: int  # A process in the second node's namespaces.
    agent: Path  # What mpirun calls in place of ssh.

    def run_on(self, node: int, command: str) -> bytes:
        enter = ["nsenter", f"--target={self.second}", "--net", "--uts"] if node else []
        return subprocess.run([*enter, *command.split()], check=True, stdout=subprocess.PIPE).stdout

    def limit_link(self, bits_per_second: int) -> None:
        bucket = f"tbf rate {bits_per_second}bit burst 128kb limit 16mb"
        for node in range(2):
            self.run_on(node, f"tc qdisc replace dev {DEVICE} root {bucket}")

    def bytes_sent(self) -> list[int]:
        """By each node so far, as the kernel counts them: with all headers."""
        return [
            json.loads(self.run_on(node, f"tc -s -json qdisc show dev {DEVICE}"))[0]["bytes"]
            for node in range(2)
        ]

    def mpirun(self, ranks_per_node: int, commands: list[list[str]], tcp: dict[str, int]) -> None:
        """Runs each node's command on its ranks. `tcp` has settings of Open MPI's TCP transport."""
        settings = {
            "plm_rsh_agent": str(self.agent),
            "pml": "ob1",
            "btl": "self,vader,tcp",
            "btl_tcp_if_include": DEVICE,
            "mpi_yield_when_idle": "0",  # On a busy machine, each poll would cost a time slice.
            **{f"btl_tcp_{name}": str(value) for name, value in tcp.items()},
        }
        line = ["mpirun", "--oversubscribe", "--bind-to", "none"]
        for name, value in settings.items():
            line += ["--mca", name, value]
        for address, command in zip(ADDRESSES, commands, strict=True):
            line += ["--host", f"{address}:{ranks_per_node}", "-np", str(ranks_per_node)]
            line += [*command, ":"]
        subprocess.run(
            line[:-1], check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, timeout=300
        )


@contextlib.contextmanager
def two_nodes(scratch: Path) -> Iterator[TwoNodes]:
    """Call `become_first_node` before this."""
    if INSIDE not in os.environ:
        raise RuntimeError("this would change the machine's own network")
    stay = ["unshare", "--net", "--uts", "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(stay, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as second:
        if second.stdout is None or not second.stdout.readline():
            sys.exit("cannot make a second network namespace")
        nodes = TwoNodes(second.pid, scratch / "agent")
        nodes.agent.write_text(
            f'#!/bin/sh\nshift\nexec nsenter --target={second.pid} --net --uts sh -c "$*"\n'
        )
        nodes.agent.chmod(0o755)
        nodes.run_on(0, f"ip link add {DEVICE} type veth peer {DEVICE} netns {second.pid}")
        for node, address in enumerate(ADDRESSES):
            nodes.run_on(node, f"hostname node{node}")
            nodes.run_on(node, "ip link set lo up")
            nodes.run_on(node, f"ip address add {address}/24 dev {DEVICE}")
            nodes.run_on(node, f"ip link set {DEVICE} mtu 9000 up")
        yield nodes
