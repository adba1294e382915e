"""Loads sharded model checkpoints onto a cluster's GPUs.

Importing this package does not import torch, so `inspect` and `plan` start at once.
"""

from tpload import _native
from tpload._api import disconnect, from_pretrained, inspect, load, load_into, plan, save, transfer
from tpload._errors import Error, LoadWarning, RequestError
from tpload._options import Options
from tpload._results import Filled, Progress, Weights

__version__ = _native.VERSION
__all__ = [
    "Error",
    "Filled",
    "LoadWarning",
    "Options",
    "Progress",
    "RequestError",
    "Weights",
    "disconnect",
    "from_pretrained",
    "inspect",
    "load",
    "load_into",
    "plan",
    "save",
    "transfer",
]
