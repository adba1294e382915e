"""Loads sharded model checkpoints onto a cluster's GPUs.

Importing this package does not import torch, so `inspect` and `plan` start at once.
"""

from tpload import _native
from tpload._api import disconnect, inspect, load, load_into, plan, save
from tpload._errors import Error, RequestError
from tpload._options import Options
from tpload._results import Filled, Progress, Weights

__version__ = _native.VERSION
__all__ = [
    "Error",
    "Filled",
    "Options",
    "Progress",
    "RequestError",
    "Weights",
    "disconnect",
    "inspect",
    "load",
    "load_into",
    "plan",
    "save",
]
