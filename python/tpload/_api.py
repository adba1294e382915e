"""The public functions. Those that need torch import it when they are called."""

from __future__ import annotations

import atexit
import json
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tpload import _native
from tpload._job import run_job
from tpload._options import Options, StrPath, to_settings
from tpload._results import Filled, Progress, Weights

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup
    from typing_extensions import Unpack

    from tpload._fill import Filler


def load(
    checkpoint: StrPath,
    *,
    group: ProcessGroup | None = None,
    on_progress: Callable[[Progress], object] | None = None,
    **options: Unpack[Options],
) -> Weights:
    """Loads this rank's slices of a checkpoint.

    `checkpoint` is a folder, a file, an index, or a model id in the local Hugging Face cache. The
    call is collective over `group`: by default torch's default group if there is one, else the
    ranks of mpirun or srun, else this process. A failure on any rank is raised on all.
    """
    from tpload._slots import take_tensors

    def work(job: _native.Job) -> Weights:
        loaded = job.load(os.fsencode(checkpoint), to_settings(options))
        report = json.loads(loaded.report)
        return Weights(take_tensors(loaded), report, dict(loaded.device_map), loaded.origin)

    return run_job(work, group, options.get("timeout"), on_progress)


def load_into(
    target: torch.nn.Module | Mapping[str, torch.Tensor],
    checkpoint: StrPath,
    *,
    strict: bool = True,
    group: ProcessGroup | None = None,
    on_progress: Callable[[Progress], object] | None = None,
    **options: Unpack[Options],
) -> Filled:
    """Fills a module's tensors, or a mapping's, in place and in their own dtypes and devices.

    A DTensor gets what its placements say. Any other tensor has the shape of this rank's slice, or
    of the whole. A module's tensors on the meta device are replaced by real ones. If anything is
    misshapen or, when `strict`, missing or unexpected, the error lists it all and nothing is
    written. It is collective, as `load` is.
    """
    from tpload._fill import Filler

    def work(job: _native.Job) -> Filler:
        filler = Filler(target, strict, options)
        filler.load(job, os.fsencode(checkpoint))
        return filler

    return run_job(work, group, options.get("timeout"), on_progress).commit()


def save(
    weights: Weights,
    folder: StrPath,
    *,
    force: bool = False,
    group: ProcessGroup | None = None,
    on_progress: Callable[[Progress], object] | None = None,
    staging: int | str | None = None,
    timeout: float | None = None,
) -> None:
    """Writes what `load` returned, with its present values, as a checkpoint that loads at any mesh.

    It is collective over the ranks that loaded it. A folder that holds anything is replaced only
    with `force`, and only once the new contents are whole.
    """
    from tpload._slots import describe

    def work(job: _native.Job) -> None:
        if not isinstance(weights, Weights):
            raise TypeError(f"only what tpload.load returned can be saved, not a {type(weights)}")
        slots = [describe(name, tensor) for name, tensor in weights.items()]
        settings = to_settings({"staging": staging, "timeout": timeout})
        job.save(weights._origin, slots, os.fsencode(folder), settings, bool(force))

    run_job(work, group, timeout, on_progress)


@atexit.register
def disconnect() -> None:
    """Ends the NCCL communicator that is kept between loads, and frees its GPU memory.

    It is not collective. The next load that exchanges anything connects again.
    """
    _native.disconnect()


def plan(checkpoint: StrPath, **options: Unpack[Options]) -> dict[str, Any]:
    """What `tpload plan --json` prints. It reads headers only, in this process alone."""
    planned: dict[str, Any] = json.loads(
        _native.plan(os.fsencode(checkpoint), to_settings(options))
    )
    return planned


def inspect(checkpoint: StrPath, **options: Unpack[Options]) -> dict[str, Any]:
    """What `tpload inspect --json` prints. It reads headers only, in this process alone."""
    found: dict[str, Any] = json.loads(
        _native.inspect(os.fsencode(checkpoint), to_settings(options))
    )
    return found
