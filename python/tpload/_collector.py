"""Keeps Python's garbage collector out of work that makes many objects."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Each stored tensor makes a few objects, and every so many have it walk all that torch and
    transformers hold. With 50,000 tensors, that would take as long as the rest."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
