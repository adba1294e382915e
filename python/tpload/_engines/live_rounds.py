"""Gets an engine's tensors from other ranks' memory, in the turns of one transfer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from torch.distributed import ProcessGroup

from tpload import _native
from tpload._engines.rounds import Idle, Rounds, Source, recipient_of
from tpload._errors import Error
from tpload._options import to_settings
from tpload._slots import Listing, Recipient, Slot
from tpload._transfer import Party, Session, Turn

LIVE = Source("the source", {}, converts=False)


class LiveRounds(Rounds):
    """Each turn tells all ranks who goes on, so nothing else passes between them."""

    def __init__(
        self, group: ProcessGroup, gpu: int, config: str, options: Mapping[str, Any]
    ) -> None:
        super().__init__(group, gpu, None)
        self._options = {**options, "device": "cpu" if gpu < 0 else f"cuda:{gpu}"}
        self._session = Session(group, self._options)
        self._party = Party([], None, config, None, goes_on=True, is_engine=True)

    def fill(self, source: Source, slots: list[Slot]) -> None:
        # With no `adapt`, the next update reuses the schedule.
        self._supply(source, recipient_of(slots, None, source.converts))

    def give_up(self, cause: BaseException) -> None:
        def fail(job: _native.Job) -> _native.Transferred:
            raise Error(f"the engine could not load its weights: {cause}")

        with contextlib.suppress(Error):
            self._turn(fail)

    def _run(self, source: Source, slots: list[Slot]) -> tuple[Listing, bool]:
        return self._round(source, slots)

    def _take_turn(self, state: Idle) -> Idle | None:
        party = self._party._replace(goes_on=state is Idle.PAUSED)
        turn = self._turn(lambda job: job.transfer(party, to_settings(self._options), None))
        if turn.report is not None:
            return None
        return Idle.PAUSED if turn.someone_goes_on else Idle.DONE

    def _supply(self, source: Source, recipient: Recipient) -> None:
        self._turn(lambda job: job.transfer(self._party, to_settings(self._options), recipient))

    def _turn(self, work: Callable[[_native.Job], _native.Transferred]) -> Turn:
        if self.is_over:
            raise Error("the transfer has ended; start another")
        try:
            turn = self._session.take(work)
        except BaseException:
            self.is_over = True
            raise
        if turn.report is not None:
            self._count(turn.report)
        return turn
