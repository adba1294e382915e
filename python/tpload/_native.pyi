from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tpload._group import GroupLink
from tpload._slots import Recipient, Slot
from tpload._transfer import Party

VERSION: str
FP64_ROUNDING_PROBE: float
DEFAULT_TIMEOUT: float
TARGETS_UNTOUCHED: str
TARGETS_WRITTEN: str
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

class Transferred:
    filled: Filled | None
    someone_goes_on: bool

class Job:
    def load(self, path: bytes, settings: _Settings, /) -> Loaded: ...
    def describe_model(self, path: bytes, settings: _Settings, /) -> str: ...
    def fill(self, path: bytes, settings: _Settings, recipient: Recipient, /) -> Filled: ...
    def transfer(
        self, party: Party, settings: _Settings, recipient: Recipient | None, /
    ) -> Transferred: ...
    def save(
        self,
        origin: Origin,
        slots: Sequence[Slot],
        folder: bytes,
        settings: _Settings,
        force: bool,
        /,
    ) -> list[str]: ...

def set_fp64_rounds_once(once: bool, /) -> None: ...
def forgo_gpus() -> None: ...
def run(
    link: GroupLink | None,
    use_launcher: bool,
    timeout: float,
    on_progress: Callable[[str, int, int], None],
    work: Callable[[Job], None],
    aftermath: str,
    /,
) -> None: ...
def end_mpi() -> None: ...
def disconnect() -> None: ...
def prefer_huge_pages(address: int, size: int, /) -> None: ...
def staging_bytes(settings: _Settings, /) -> int: ...
def plan(path: bytes, settings: _Settings, /) -> str: ...
def inspect(path: bytes, settings: _Settings, /) -> str: ...
def outlines() -> str: ...
def unroll(architecture: str, config: str, /) -> str: ...
