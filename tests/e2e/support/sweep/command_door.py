"""A sweep's calls as jobs of the command, one for each."""

from support import devices
from support.command import BUILD, run
from support.faults import inject, inject_stall
from support.sweep.calls import RANKS, Call


def arguments_of(call, place):
    """Those after the checkpoint."""
    options = [f"--{name}={value}" for name, value in call.options.items()]
    return [
        *["--save"] * (call.verb == "save"),
        place / "out",
        "--force",
        f"--tp={RANKS}",
        *options,
    ]


class CommandDoor:
    name = "command"
    calls_at_once = 4

    def loads(self):
        calls = [Call("save"), Call("reshard")]
        if (BUILD / "stand_in").is_dir():
            calls.append(Call("save", device=devices.stand_in()))
        return calls

    def inject(self, call, source, fault, place):
        verb = "load" if call.verb == "save" else call.verb
        arguments = verb, source, *arguments_of(call, place)
        if fault and fault.effect in ("stop", "hang"):
            return inject_stall(fault, *arguments, device=call.device)
        return inject([fault] if fault else [], *arguments, device=call.device, census=not fault)

    def fetch(self, call, addresses, environments, place):
        arguments = *arguments_of(call, place), "--device", call.device.option
        return run(
            "load" if call.verb == "save" else call.verb,
            ranks=RANKS,
            rank_arguments=lambda rank: [addresses[rank], *arguments],
            rank_environment=lambda rank: environments[rank] | call.device.environment,
        )

    def close(self):
        pass

    def reset(self):
        pass
