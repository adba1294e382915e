"""Two hosts, played by network namespaces that reach nothing else, lose the link between them."""

import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints import write_hf
from support.command import ERROR, execute
from support.faults import Fault, RankLog, process_state, rank_command, wait_for, wait_until_gone
from support.models import Llama

pytestmark = pytest.mark.long

TIMEOUT = 5
NETWORKS = {"control": "10.0.1", "data": "10.0.2"}


class Host:
    def __init__(self, name):
        script = f"hostname {name} && ip link set lo up && echo ready && exec cat"
        command = ["unshare", "--net", "--uts", "sh", "-c", script]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.is_ready = self.holder.stdout.readline() == b"ready\n"
        self.enter = ["nsenter", "--target", str(self.holder.pid), "--net", "--uts"]

    def ip(self, words):
        subprocess.run([*self.enter, "ip", *words.split()], check=True)


@pytest.fixture
def hosts():
    if not all(map(shutil.which, ["ip", "unshare", "nsenter"])):
        pytest.skip("needs iproute2 and util-linux")
    near, far = Host("near"), Host("far")
    with near.holder, far.holder:
        if not (near.is_ready and far.is_ready):
            pytest.skip("cannot make network namespaces: it needs root")
        for link, network in NETWORKS.items():
            near.ip(f"link add {link} type veth peer name {link} netns {far.holder.pid}")
            for number, host in enumerate([near, far], 1):
                host.ip(f"address add {network}.{number}/24 dev {link}")
                host.ip(f"link set {link} up")
        yield near, far


@pytest.mark.parametrize("launchers_link", NETWORKS)
def test_a_cut_link_ends_every_rank(hosts, folder, tmp_path, launchers_link):
    near, far = hosts
    source, agent = write_hf(folder, Llama(head_dim=8)), tmp_path / "agent"
    agent.write_text(f'#!/bin/sh\nshift\nexec {" ".join(far.enter)} sh -c "$*"\n')
    agent.chmod(0o755)
    settings = {
        "plm_rsh_agent": agent,
        "oob_tcp_if_include": launchers_link,
        "btl": "self,tcp",
        "btl_tcp_if_include": "data",
    }
    arguments = ["load", source, "--device", "cpu", "--timeout", TIMEOUT, "--io", "buffered"]
    arguments += ["--exchange", "always", "--staging", "1MiB"]
    logs = [tmp_path / "near.log", tmp_path / "far.log"]
    command = [*near.enter, "mpirun", "--bind-to", "none"]
    command += ["-np", 1, "--host", "10.0.1.1", *rank_command(arguments, source, logs[0]), ":"]
    command += ["-np", 1, "--host", "10.0.1.2"]
    command += rank_command(arguments, source, logs[1], Fault("read", "stop", 1, 1))
    environment = os.environ | {f"OMPI_MCA_{name}": str(value) for name, value in settings.items()}

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(execute, command, environment, 60)
        # The far rank stands still in the middle of the load, just while the link is cut.
        wait_for(lambda: job.done() or process_state(RankLog.read(logs[1]).pid) == "T", "a stop")
        assert not job.done(), job.result().stderr
        far.ip("link set data down")
        cut_at = time.monotonic()
        os.kill(RankLog.read(logs[1]).pid, signal.SIGCONT)
        wait_until_gone([RankLog.read(log) for log in logs])
        print(f"the ranks ended {time.monotonic() - cut_at - TIMEOUT:.2f} s after the timeout")
        if launchers_link == "data":
            far.ip("link set data up")  # mpirun itself waits to hear from its daemon.
        outcome = job.result()

    # Each side of the cut may tell what it saw.
    errors = [line for line in outcome.stderr.splitlines() if line.startswith(ERROR)]
    assert outcome.status == 1
    assert 1 <= len(errors) <= 2, outcome.stderr
    assert "phase 'load': no answer from rank 1 on far" in errors[0]
    assert all("phase 'load': no answer from rank 0 on near" in error for error in errors[1:])
