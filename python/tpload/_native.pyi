from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tpload._group import GroupLink
from tpload._slots import Recipient, Slot

VERSION: str
TORCH_VERSION: str
DEFAULT_TIMEOUT: float
REPEATABLE: dict[str, bool]

_Settings: TypeAlias = Sequence[tuple[str, bytes]]

class Origin: ...

class Loaded:
    report: str
    origin: Origin
    device_map: list[tuple[str, int | str]]
    def take_tensors(self) -> list[tuple[list[str], str, list[int], Any]]: ...

class Filled:
    report: str
    fillings: list[tuple[int, str] | None]
    device_map: list[tuple[str, int | str]]
    missing: list[str]
    unexpected: list[str]

class Job:
    def load(self, path: bytes, settings: _Settings, /) -> Loaded: ...
    def fill(self, path: bytes, settings: _Settings, recipient: Recipient, /) -> Filled: ...
    def save(
        self,
        origin: Origin,
        slots: Sequence[Slot],
        folder: bytes,
        settings: _Settings,
        force: bool,
        /,
    ) -> None: ...

def run(
    link: GroupLink | None,
    use_launcher: bool,
    timeout: float,
    on_progress: Callable[[str, int, int], None],
    work: Callable[[Job], None],
    /,
) -> None: ...
def end_mpi() -> None: ...
def disconnect() -> None: ...
def plan(path: bytes, settings: _Settings, /) -> str: ...
def inspect(path: bytes, settings: _Settings, /) -> str: ...
