"""How a job must end after a fault of the injector: with the right rank and the cause."""

import re
import signal

from support.command import ERROR
from support.faults import HOST

CAUSES = {
    "header": "Input/output error",
    "read": "Input/output error",
    "allocate": "cannot allocate",
    "new": "out of host memory",
    "send": "MPI_Issend failed|gloo cannot send",
    "exchange": "MPI_Irecv failed|gloo cannot receive",
    "write": "No space left",
    "sync": "No space left",
    "progress": "the caller gave up",
}
PHASES = {
    "init": "start",
    "join": "start",
    "header": "open",
    "plan": "plan",
    "read": "load|reshard",
    "exchange": "load",
    "write": "save|reshard",
    "sync": "save|reshard",
    "finalize": "finish",
}


def assert_cause_is_named(door, fault, trial):
    outcome, rank = trial.outcome, f"rank {fault.rank}"
    if fault.effect in ("error", "once") and fault.point in CAUSES:
        message = outcome.failed(1)
        # A job's first messages tell the hosts' names.
        host = f"( on {re.escape(HOST)})" + "?" * (fault.point in ("send", "progress"))
        # A bad header is named with the rank only where hosts have their own copies.
        assert fault.point == "header" or re.match(f"{rank}{host}: ", message), message
        assert re.search(CAUSES[fault.point], message), message
        if fault.point in ("header", "write", "sync"):
            assert trial.logs[fault.rank].file in message
        assert fault.point != "read" or ".safetensors" in message
    elif fault.effect == "truncate":
        assert re.search("cut short|changed", outcome.failed(1, ".safetensors"))
    elif fault.effect == "int":
        outcome.failed(1, f"{rank} on {HOST}:", "KeyboardInterrupt")
    elif fault.effect in ("stop", "hang"):
        phases = PHASES.get(fault.point, r"\w+")
        assert re.search(f"phase '({phases})': .*{rank}", outcome.failed(1)), outcome.stderr
    elif fault.effect == "kill" and door.name != "command":
        assert re.search(f"(no answer from|connection with) {rank}", outcome.failed(1)), outcome
    elif fault.effect in ("kill", "term"):
        number = signal.SIGKILL if fault.effect == "kill" else signal.SIGTERM
        assert outcome.status == 128 + number, outcome.stderr
        assert outcome.stderr.count(ERROR) <= 1
    else:
        outcome.succeeded()
