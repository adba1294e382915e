"""A small server of a folder's files, on loopback, that misbehaves on request."""

import contextlib
import os
import socket
import ssl
import struct
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from support.command import BUILD
from support.s3_server import PROGRAMS


def require_remote_stores():
    if not (BUILD / "libtpload_http.so").exists():
        pytest.skip("this build has no remote stores, for lack of libcurl or pugixml")


def require_s3_server():
    require_remote_stores()
    if not (PROGRAMS / "weed").exists():
        pytest.skip("no SeaweedFS; launch/setup.sh --tests installs it with micromamba or conda")


def isolate(patch):
    require_remote_stores()
    forget_own_settings(patch)


def forget_own_settings(patch):
    """No setting of the developer's own may lead a test to another host, or lend it a key."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "HF_", "HUGGING")) or name.lower().endswith("_proxy"):
            patch.delenv(name)
    patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "HF_TOKEN_PATH"]:
        patch.setenv(name, os.devnull)


@dataclass
class Asked:
    path: str
    query: dict
    headers: Message
    body: str


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):  # The client may hang up at any time.
            super().handle()

    def log_message(self, *_):
        pass

    def do_GET(self):
        parts = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.asked = Asked(unquote(parts.path), dict(parse_qsl(parts.query)), self.headers, body)
        self.server.log.append(self.asked)
        self.server.respond(self)

    do_POST = do_PUT = do_GET  # noqa: N815

    @property
    def wanted(self):
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        return range(int(first), int(last) + 1)

    @property
    def is_for_weights(self):
        """Not for a file's start, where its header is."""
        return "Range" in self.headers and self.wanted.start > 0

    def answer(self, status, body=b"", headers=None, cut=None):
        """With `cut`, only that share of the body is sent."""
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        sent = body if cut is None else body[: int(len(body) * cut)]
        with self.server.counting:
            self.server.bytes_sent += len(sent)
        self.wfile.write(sent)
        self.close_connection |= cut is not None

    def send_file(self, name=None, *, ranges=True, if_match=True, headers=None, **how):
        """`shift` and `most` distort the range, and say so."""
        path = self.server.root / (name or self.asked.path).lstrip("/")
        if not path.is_file():
            return self.answer(404)
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            tag = f'"{status.st_ino}-{status.st_mtime_ns}"'
            own = {"ETag": tag, "Last-Modified": self.date_time_string(status.st_mtime)}
            if if_match and self.headers.get("If-Match", tag) != tag:
                return self.answer(412)
            if not ranges:
                return self.answer(200, file.read(), own)
            first = file.seek(self.wanted.start + how.pop("shift", 0))
            body = file.read(min(len(self.wanted), how.pop("most", len(self.wanted))))
        if not body:
            return self.answer(416)
        own["Content-Range"] = f"bytes {first}-{first + len(body) - 1}/{status.st_size}"
        return self.answer(206, body, own | (headers or {}), **how)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        os.close(self.connection.detach())
        self.close_connection = True

    def stall(self):
        """Until the client gives up."""
        self.rfile.read(1)
        self.close_connection = True


class WebServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, root, respond=Exchange.send_file, certificate=None):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.root, self.respond = root, respond
        self.log, self.bytes_sent, self.counting = [], 0, threading.Lock()
        self.url = f"http{'s' if certificate else ''}://127.0.0.1:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
