"""Faults of a server that is a web server, S3 and the Hub at once, and knows which rank asks."""

import base64
import itertools
import json
import re
import threading
from collections import Counter
from dataclasses import dataclass, field, replace

from support.checkpoints import write_hf
from support.faults import HOST, Fault, RankLog, Trial
from support.network_faults import BEFORE_A_BODY, FINAL, PASSING
from support.sweep.calls import MODEL, RANKS, assert_result
from support.sweep.files import assert_no_save_is_lost
from support.web_server import WebServer, require_remote_stores

COMMIT = "0123456789" * 4
ATTEMPTS = 4
ADDRESSES = {
    "web": "http://rank{rank}:secret@{host}/{job}/",
    "s3": "s3://{job}/",
    "hub": "hf://org/{job}",
}

# The points are requests: for a listing or a small file, for a header, and for weights.
ALL_KINDS = [
    *(("lookup", effect) for effect in BEFORE_A_BODY),
    *itertools.product(["header", "read"], PASSING),
    *(("read", effect) for effect in FINAL),
    *((point, "outage") for point in ["lookup", "header", "read"]),
]


@dataclass
class Job:
    fault: Fault | None
    logs: list = field(default_factory=lambda: [RankLog(calls=Counter()) for _ in range(RANKS)])
    fired: bool = False


def rank_of(exchange):
    """Each has a user name, a key and a token of its own."""
    scheme, _, identity = exchange.headers["Authorization"].partition(" ")
    identity = base64.b64decode(identity).decode() if scheme == "Basic" else identity
    return int(re.search(r"rank(\d)", identity)[1])


def point_of(exchange):
    if not exchange.asked.path.endswith(f"of-{RANKS:05}.safetensors"):
        return "lookup"
    # Some faults would leave the reply to a very short range as it is.
    if len(exchange.wanted) < 1000:
        return "short read"
    return "read" if exchange.is_for_weights else "header"


def words_of(fault, store):
    if fault.effect == "outage":
        return f"HTTP 503, after {ATTEMPTS} attempts"
    if fault.effect == "403":
        return {"s3": "check the credentials from", "hub": "HF_TOKEN"}.get(store, FINAL["403"][1])
    return FINAL[fault.effect][1]


class Stores:
    def __init__(self, door, folder):
        require_remote_stores()
        self.door = door
        self.kinds = [kind for kind in ALL_KINDS if "stall" not in kind[1]]
        self.stalls = [kind for kind in ALL_KINDS if "stall" in kind[1]]
        self.calls = [
            replace(call, options={"staging": "1MiB"}, variant=store)
            for store in ADDRESSES
            for call in door.loads()
        ]
        self._server = WebServer(write_hf(folder / "served", MODEL, files=RANKS), self._respond)
        self._jobs, self._numbers, self._lock = {}, itertools.count(), threading.Lock()

    def attempt(self, call, fault, place):
        # A name of its own keeps an earlier job's late requests from counting.
        name = f"job{next(self._numbers)}"
        job = self._jobs[name] = Job(fault)
        host = self._server.url.removeprefix("http://")
        addresses = [
            ADDRESSES[call.variant].format(rank=r, host=host, job=name) for r in range(RANKS)
        ]
        environments = [self._environment(rank, fault) for rank in range(RANKS)]
        outcome = self.door.fetch(call, addresses, environments, place)
        if job.fired and fault.effect not in PASSING:
            # What goes wrong with a listing or a header is an answer that all ranks share.
            names = [f"rank {fault.rank} on {HOST}:", ".safetensors"] * (fault.point == "read")
            assert "secret" not in outcome.failed(1, name, words_of(fault, call.variant), *names)
            assert_no_save_is_lost(call, place)
        else:
            outcome.succeeded()
            assert_result(call, place)
        return Trial(outcome, job.logs, job.fired, None)

    def close(self):
        self._server.__exit__()

    def _environment(self, rank, fault):
        return {
            "AWS_ENDPOINT_URL": self._server.url,
            "AWS_ACCESS_KEY_ID": f"rank{rank}",
            "AWS_SECRET_ACCESS_KEY": "secret",
            "HF_ENDPOINT": self._server.url,
            "HF_HUB_OFFLINE": 0,
            "HF_TOKEN": f"rank{rank}-secret",
            "TPLOAD_HTTP_ATTEMPTS": ATTEMPTS,
            "TPLOAD_HTTP_STALL_SECONDS": 2 if fault and "stall" in fault.effect else 60,
        }

    def _strikes(self, job, rank, point):
        """A passing fault strikes once, and any other from then on."""
        with self._lock:
            job.logs[rank].calls[point] += 1
            if not job.fault or (job.fault.rank, job.fault.point) != (rank, point):
                return False
            since = job.logs[rank].calls[point] - 1 - job.fault.number
            job.fired |= since == 0
            return since == 0 or (since > 0 and job.fault.effect not in PASSING)

    def _respond(self, exchange):
        path = exchange.asked.path
        job = self._jobs[re.search(r"job\d+", path)[0]]
        names = [file.name for file in self._server.root.iterdir()]
        exchange.asked.path = re.sub(rf".*job\d+(/resolve/{COMMIT})?", "", path)
        if self._strikes(job, rank_of(exchange), point_of(exchange)):
            effect = job.fault.effect
            if effect in FINAL:
                FINAL[effect][0](exchange)
            else:
                PASSING["503" if effect == "outage" else effect](exchange)
        elif path.startswith("/api/models/"):
            files = [{"rfilename": name} for name in names]
            exchange.answer(200, json.dumps({"sha": COMMIT, "siblings": files}))
        elif "list-type" in exchange.asked.query:
            keys = "".join(f"<Contents><Key>{name}</Key></Contents>" for name in names)
            exchange.answer(200, f"<ListBucketResult>{keys}</ListBucketResult>")
        else:
            exchange.send_file()
