"""Makes the Python library's calls for test_doors.py, and writes down what each raises."""

import json
import os
import sys
from pathlib import Path

import torch

import tpload


def call(request):
    options = {name.replace("-", "_"): value for name, value in request["options"].items()}
    if request["call"] == "load_into":
        tensors = {name: torch.zeros(shape).half() for name, shape in request["shapes"].items()}
        tpload.load_into(tensors, request["checkpoint"], **options)
        return
    weights = tpload.load(request["checkpoint"], **options)
    if request["call"] == "save":
        tpload.save(weights, request["out"])


def outcome(request):
    try:
        call(request)
    except tpload.Error as error:
        return 2 if isinstance(error, tpload.RequestError) else 1, str(error)
    return 0, ""


if __name__ == "__main__":
    stem = f"{sys.argv[1]}.{os.environ['OMPI_COMM_WORLD_RANK']}"
    requests = json.loads(Path(f"{stem}.in").read_text())
    Path(f"{stem}.out").write_text(json.dumps([outcome(request) for request in requests]))
