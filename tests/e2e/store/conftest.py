import contextlib

import pytest

from support.checkpoints import write_hf
from support.every_format import MODEL
from support.web_server import Exchange, WebServer, isolate


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    isolate(monkeypatch)


@pytest.fixture
def serve(tmp_path):
    """serve(respond) starts a WebServer of tmp_path."""
    with contextlib.ExitStack() as servers:
        yield lambda respond=Exchange.send_file, **how: servers.enter_context(
            WebServer(tmp_path, respond, **how)
        )


@pytest.fixture
def checkpoint(folder):
    """MODEL in three files, which a server has under /checkpoint."""
    return write_hf(folder, MODEL, files=3)
