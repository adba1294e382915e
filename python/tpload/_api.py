"""The public functions. Those that need torch import it when they are called."""

from __future__ import annotations

import atexit
import functools
import json
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tpload import _native
from tpload._errors import Error, LoadWarning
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

    `checkpoint` is a folder, a file or an index, by its path or at an address such as "s3://...";
    or a model id in the local Hugging Face cache. The call is collective over `group`: by default
    torch's default group if there is one, else the ranks of mpirun or srun, else this process. A
    failure on any rank is raised on all.
    """
    from tpload._slots import take_tensors

    def work(job: _native.Job) -> Weights:
        loaded = job.load(os.fsencode(checkpoint), to_settings(options))
        report = json.loads(loaded.report)
        return Weights(take_tensors(loaded), report, dict(loaded.device_map), loaded.origin)

    weights = run_job(work, group, options.get("timeout"), on_progress)
    _warn(weights.report)
    return weights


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
    misshapen or, when `strict`, missing or unexpected, the error lists each kind and nothing is
    written. It is collective, as `load` is.
    """
    from tpload._fill import Filler

    def work(job: _native.Job) -> Filler:
        filler = Filler(target, strict, options)
        filler.load(functools.partial(job.fill, os.fsencode(checkpoint)))
        return filler

    filled = run_job(work, group, options.get("timeout"), on_progress).commit()
    _warn(filled.report)
    return filled


def from_pretrained(
    checkpoint: StrPath,
    *,
    model_class: type | None = None,
    strict: bool | None = None,
    group: ProcessGroup | None = None,
    on_progress: Callable[[Progress], object] | None = None,
    **keywords: Any,
) -> Any:
    """What transformers' `from_pretrained` would return, from a checkpoint in any format.

    It takes transformers' keywords and tpload's options. The class is the config's, unless
    `model_class` names a model or an Auto class. A tensor that the checkpoint lacks is an error if
    `strict`, which is the default for the config's own class; otherwise it is newly initialised,
    with a warning. The model's `tpload_report` says how it went. It is collective, as `load` is.
    """
    import transformers

    from tpload._transformers import OLDEST, is_supported

    if not is_supported(transformers.__version__):
        raise Error("from_pretrained needs transformers {}.{} or later; upgrade it".format(*OLDEST))
    from tpload._pretrained import PretrainedLoad

    work = PretrainedLoad(checkpoint, model_class, strict, keywords).run
    result, report = run_job(work, group, keywords.get("timeout"), on_progress)
    _warn(report)
    return result


def transfer(
    source: Weights | torch.nn.Module | Mapping[str, torch.Tensor] | None,
    target: torch.nn.Module | Mapping[str, torch.Tensor] | None,
    *,
    strict: bool = True,
    config: Any = None,
    group: ProcessGroup | None = None,
    on_progress: Callable[[Progress], object] | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Fills each rank's target, as `load_into` would, from the sources of all. Gives the report.

    In a source, a DTensor and what `load` returned are slices, and any other tensor is whole. An
    error's last line says whether anything was written. `config` is the model's, if neither side
    is a transformers model: slices that are no DTensors need it, and so do layouts. It is
    collective, as `load` is. A repeated call with the same tensors reuses its schedule.
    """
    from tpload import _transfer

    session = _transfer.Session(group, options, on_progress)
    report = _transfer.transfer(session, source, target, config, strict, options)
    _warn(report)
    return report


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

    def work(job: _native.Job) -> list[str]:
        if not isinstance(weights, Weights):
            raise TypeError(f"only what tpload.load returned can be saved, not a {type(weights)}")
        slots = [describe(name, tensor) for name, tensor in weights.items()]
        settings = to_settings({"staging": staging, "timeout": timeout})
        return job.save(weights._origin, slots, os.fsencode(folder), settings, bool(force))

    _warn({"warnings": run_job(work, group, timeout, on_progress)})


@atexit.register
def disconnect() -> None:
    """Frees what is kept between calls: the NCCL communicator, with its GPU memory, and the
    schedules and connections of transfers.

    It is not collective. The next call that exchanges anything connects again.
    """
    if groups := sys.modules.get("tpload._group"):
        groups.drop_connections()
    _native.disconnect()


def plan(checkpoint: StrPath, **options: Unpack[Options]) -> dict[str, Any]:
    """What `tpload plan --json` prints. It reads headers only, in this process alone."""
    planned: dict[str, Any] = json.loads(
        _native.plan(os.fsencode(checkpoint), to_settings(options))
    )
    _warn(planned)
    return planned


def inspect(checkpoint: StrPath, **options: Unpack[Options]) -> dict[str, Any]:
    """What `tpload inspect --json` prints. It reads headers only, in this process alone."""
    found: dict[str, Any] = json.loads(
        _native.inspect(os.fsencode(checkpoint), to_settings(options))
    )
    return found


def _warn(report: Mapping[str, Any]) -> None:
    for text in report["warnings"]:
        warnings.warn(text, LoadWarning, stacklevel=3)
