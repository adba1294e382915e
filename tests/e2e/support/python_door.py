"""tests/api/door.cpp in Python. Given a number too, it forks that many ranks of a gloo group."""

import ctypes
import json
import os
import signal
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import tpload

PROCESS = ctypes.CDLL(None)
HAS_INJECTOR = hasattr(PROCESS, "fault_arm")
if HAS_INJECTOR:
    PROCESS.fault_strikes.restype = ctypes.c_bool
    PROCESS.fault_disarm()


def fail_if_struck(point, words):
    if HAS_INJECTOR and PROCESS.fault_strikes(point):
        raise RuntimeError(words)


class FaultyGloo(dist.ProcessGroupGloo):
    def __init__(self, *arguments):
        fail_if_struck(b"connect", "gloo cannot connect")
        super().__init__(*arguments)

    def send(self, *arguments):
        fail_if_struck(b"send", "gloo cannot send")
        return super().send(*arguments)

    def recv(self, tensors, peer, tag):
        if tag == 0:  # Any other is for closing the connection.
            fail_if_struck(b"exchange", "gloo cannot receive")
        return super().recv(tensors, peer, tag)


def call(request, held):
    options = {name.replace("-", "_"): value for name, value in request["options"].items()}
    options["on_progress"] = lambda _: fail_if_struck(b"progress", "the caller gave up")
    verb, checkpoint = request["call"], request["checkpoint"]
    held["target"] = {name: torch.zeros(shape).half() for name, shape in request["shapes"].items()}
    if verb == "transfer":
        held["loaded"] = tpload.load(checkpoint, device="cpu")
    if HAS_INJECTOR:
        PROCESS.fault_arm()
    if verb == "transfer":
        tpload.transfer(held["loaded"], held["target"] or None, **options)
    elif verb == "load_into":
        tpload.load_into(held["target"], checkpoint, **options)
    else:
        held["loaded"] = tpload.load(checkpoint, **options)
    if verb == "save":
        taken = {name: options[name] for name in options.keys() & {"timeout", "on_progress"}}
        tpload.save(held["loaded"], request["out"], force=True, **taken)


def answer(request):
    os.environ.update(request.get("environment", {}))
    held, thrown = {"loaded": {}}, (0, "")
    try:
        call(request, held)
    except tpload.Error as error:
        thrown = 2 if isinstance(error, tpload.RequestError) else 1, str(error)
    except (RuntimeError, KeyboardInterrupt) as own:  # A rank gets its own exception back.
        thrown = 1, "\n".join([repr(own), *getattr(own, "__notes__", [])])
    if HAS_INJECTOR:
        PROCESS.fault_disarm()
    for kind, tensors in held.items() if "dump" in request else []:
        parts = [tensors[name].view(torch.uint8).numpy().tobytes() for name in sorted(tensors)]
        Path(f"{request['dump']}.{kind}").write_bytes(b"".join(parts))
    return thrown


def serve(stem):
    with Path(f"{stem}.in").open() as requests, Path(f"{stem}.out").open("w") as answers:
        for line in requests:
            print(json.dumps(answer(json.loads(line))), file=answers, flush=True)


def serve_as_group(stem, ranks):
    """This process keeps the store, as torchrun's does, so that it outlives any rank."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    for rank in range(ranks):
        if os.fork() == 0:
            store = dist.TCPStore(host, port)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
            dist.ProcessGroupGloo = FaultyGloo
            serve(f"{stem}.{rank}")
            os._exit(0)
    store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    for _ in range(ranks):
        # Only the injector sends SIGKILL.
        if (status := os.waitstatus_to_exitcode(os.wait()[1])) not in (0, -signal.SIGKILL):
            sys.exit(f"a rank ended with status {status}")


if __name__ == "__main__":
    if len(sys.argv) > 2:
        serve_as_group(sys.argv[1], int(sys.argv[2]))
    else:
        serve(f"{sys.argv[1]}.{os.environ['OMPI_COMM_WORLD_RANK']}")
