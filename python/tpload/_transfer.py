"""One rank's side of a transfer between live tensors."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from tpload import _native, _transformers
from tpload._errors import RequestError
from tpload._fill import Filler
from tpload._job import run_job
from tpload._options import Settings, to_settings
from tpload._results import Progress, Weights
from tpload._slots import Recipient, Slot, describe

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Party(NamedTuple):
    """As in src/operations/transfer/transfer.h."""

    source: list[Slot]
    origin: _native.Origin | None
    config: str
    owner: object
    goes_on: bool = False
    is_engine: bool = False


class Turn(NamedTuple):
    report: dict[str, Any] | None
    """None if no rank had a target."""
    someone_goes_on: bool


class Session:
    """A transfer into an engine takes several jobs, and a rank that only holds joins them all."""

    def __init__(
        self,
        group: ProcessGroup | None,
        options: Mapping[str, Any],
        on_progress: Callable[[Progress], object] | None = None,
    ) -> None:
        self._group, self._options, self._on_progress = group, options, on_progress
        self.reports: list[dict[str, Any]] = []

    def take(self, work: Callable[[_native.Job], _native.Transferred]) -> Turn:
        has_moved = any(each["bytes_read"] for each in self.reports)
        aftermath = _native.TARGETS_WRITTEN if has_moved else _native.TARGETS_UNTOUCHED
        result = run_job(
            work, self._group, self._options.get("timeout"), self._on_progress, aftermath
        )
        report = None if result.filled is None else json.loads(result.filled.report)
        self.reports += [report] if report else []
        return Turn(report, result.someone_goes_on)

    def join(self, party: Callable[[], Party]) -> Turn:
        """With no target."""
        return self.take(lambda job: job.transfer(party(), to_settings(self._options), None))

    def report(self) -> dict[str, Any]:
        """That of the turn that moved the most, with the totals of all."""
        if not self.reports:
            raise RequestError("no rank wants anything; pass a target on at least one")
        totals = {key: sum(each[key] for each in self.reports) for key in ("seconds", "bytes_read")}
        warnings = list(dict.fromkeys(text for each in self.reports for text in each["warnings"]))
        largest = max(self.reports, key=lambda each: each["bytes_read"])
        return largest | totals | {"warnings": warnings}


def transfer(
    session: Session, source: object, target: object, config: object, strict: bool, options: Any
) -> dict[str, Any]:
    # Arguments are looked at inside a job, where the other ranks hear of a wrong one.
    party = functools.cache(lambda: _party_of(source, target, config))
    fillers: list[Filler] = []

    def fill(job: _native.Job) -> _native.Transferred:
        results = []

        def supply(settings: Settings, recipient: Recipient) -> _native.Filled:
            results.append(job.transfer(party(), settings, recipient))
            assert results[0].filled
            return results[0].filled

        fillers.append(Filler(target, strict, options))
        fillers[0].load(supply)
        return results[0]

    turn = session.join(party) if target is None else session.take(fill)
    if fillers:
        session.reports[0] = fillers[0].commit().report
    while turn.someone_goes_on:
        turn = session.join(party)
    return session.report()


def _party_of(source: object, target: object, config: object) -> Party:
    tensors = _tensors_of(source)
    for model in (source, target):
        if config is None and isinstance(model, nn.Module):
            config = getattr(_transformers.pretrained_model(model), "config", None)
    return Party(
        [describe(name, tensor) for name, tensor in tensors.items()],
        source._origin if isinstance(source, Weights) else None,
        config_text(config),
        tensors,
    )


def config_text(config: Any) -> str:
    if config is None:
        return ""
    if isinstance(config, Mapping):
        return json.dumps(dict(config))
    if not hasattr(config, "to_json_string"):
        raise TypeError(f"config must be a mapping or a transformers config, not {config!r}")
    return str(config.to_json_string())


def _tensors_of(source: object) -> dict[str, torch.Tensor]:
    if source is None:
        return {}
    if isinstance(source, nn.Module):
        # Its hooks have FSDP put back the shards that it has gathered.
        state = source.state_dict(keep_vars=True)
        source = {name: each for name, each in state.items() if not name.endswith("_extra_state")}
    if not isinstance(source, Mapping):
        raise TypeError(f"a {type(source).__name__} is no source; pass a module or a mapping")
    for name, tensor in source.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise TypeError(f"the source must map names to tensors, unlike at {name!r}")
    return dict(source)
