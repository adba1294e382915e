"""Checkpoints' names that are no paths of this host, as in src/core/address.h."""

import re


def is_address(name: object) -> bool:
    return isinstance(name, str) and re.match(r"[a-z0-9]+://", name) is not None


def inside(folder: str, name: str) -> str:
    """A URL's query stays at its end."""
    path, mark, query = folder.partition("?") if folder.startswith("http") else (folder, "", "")
    return f"{path.rstrip('/')}/{name}{mark}{query}"
