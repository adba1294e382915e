"""Faults in transfers, from what three ranks loaded to whole tensors on two of them."""

import torch

from support.checkpoints import write_hf
from support.sweep.calls import (
    MODEL,
    Call,
    assert_dumps_hold,
    assert_result,
    expected_slices,
    expected_targets,
)
from support.sweep.causes import assert_cause_is_named

AT_ANY_DOOR = [(point, "error") for point in ["allocate", "exchange", "progress"]]
KINDS = {
    "C++": [*AT_ANY_DOOR, ("new", "error"), ("send", "once")],
    "Python": [*AT_ANY_DOOR, ("send", "once"), ("exchange", "once")],
}
STALLS = {
    "C++": [("progress", "stop"), ("exchange", "stop"), ("send", "stop")],
    "Python": [("exchange", "stop"), ("progress", "kill"), ("send", "kill"), ("exchange", "kill")],
}


class Transfers:
    def __init__(self, door, folder):
        self.door, self.kinds, self.stalls = door, KINDS[door.name], STALLS[door.name]
        self._source = write_hf(folder / "transferred", MODEL)
        options = [{"staging": "1MiB"}, {"staging": "64MiB"}, {"staging": "1MiB", "verify": "true"}]
        self.calls = [Call("transfer", each) for each in options]

    def attempt(self, call, fault, place):
        trial = self.door.inject(call, self._source, fault, place)
        killed = fault.rank if trial.fired and fault.effect == "kill" else None
        assert_dumps_hold(place, "loaded", expected_slices(), but=killed)
        if not trial.fired:
            trial.outcome.succeeded()
            assert_result(call, place)
            return trial
        assert_cause_is_named(self.door, fault, trial)
        aftermath = trial.outcome.stderr.splitlines()[-1]
        if aftermath == "No target was written to":
            blanks = [
                {name: torch.zeros_like(tensor) for name, tensor in target.items()}
                for target in expected_targets(call)
            ]
            assert_dumps_hold(place, "target", blanks, but=killed)
        else:
            assert aftermath.startswith("The targets may be partly written"), trial.outcome.stderr
        return trial

    def close(self):
        pass
