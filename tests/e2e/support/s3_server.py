"""SeaweedFS on loopback: a real S3 server, which checks signatures. s5cmd uploads to it."""

import contextlib
import json
import os
import random
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

# launch/setup.sh --tests installs them.
PROGRAMS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tpload/s3/bin"
KEY, SECRET = "AKIDTPLOADTESTS", "s3cr3t/of+the:tests"


@dataclass
class S3Server:
    port: int

    def variables(self, port=None):
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port or self.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def s5cmd(self, *arguments, port=None, check=True):
        variables = self.variables(port)
        command = [PROGRAMS / "s5cmd", "--endpoint-url", variables["AWS_ENDPOINT_URL"], *arguments]
        ended = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
        assert ended.returncode == 0 or not check, ended.stderr
        return ended.returncode == 0

    def upload(self, folder, prefix):
        self.s5cmd("cp", f"{folder}/", f"s3://models/{prefix}/")
        return f"s3://models/{prefix}"


def _free_ports(count):
    """SeaweedFS also takes each port plus 10,000. All lie below those that the kernel hands out."""
    while True:
        ports = random.SystemRandom().sample(range(12000, 22000), count)
        with contextlib.suppress(OSError), contextlib.ExitStack() as probes:
            for port in [*ports, *(port + 10000 for port in ports)]:
                probes.enter_context(socket.create_server(("127.0.0.1", port)))
            return ports


@contextlib.contextmanager
def s3_server(folder):
    """With one empty bucket, "models"."""
    keys = [{"accessKey": KEY, "secretKey": SECRET}]
    users = {"identities": [{"name": "tests", "credentials": keys, "actions": ["Admin"]}]}
    (folder / "users.json").write_text(json.dumps(users))
    ports = dict(zip(["master", "volume", "filer", "s3"], _free_ports(4), strict=True))
    command = [PROGRAMS / "weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-s3"]
    command += ["-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=1024", "-volume.max=64", "-s3.config=users.json"]
    command += [f"-{part}.port={port}" for part, port in ports.items()]
    log = folder / "log.txt"
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as weed,
    ):
        try:
            server, deadline = S3Server(ports["s3"]), time.monotonic() + 180
            while not server.s5cmd("--retry-count=0", "mb", "s3://models", check=False):
                assert weed.poll() is None, log.read_text()[-2000:]
                assert time.monotonic() < deadline, log.read_text()[-2000:]
                time.sleep(0.3)
            yield server
        finally:
            weed.kill()
