"""A relay on loopback that stands for a long, narrow link to a server.

A connection and each request take one round trip more, and all replies share one rate. It does not
model TCP's slow start, or loss.
"""

import contextlib
import socket
import threading
import time


class SlowLink:
    def __init__(self, server_port: int, round_trip: float, bytes_per_second: float) -> None:
        self._server_port, self._round_trip, self._rate = server_port, round_trip, bytes_per_second
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port: int = self._listener.getsockname()[1]
        self.bytes_carried = 0
        """From the server, with HTTP's headers."""
        self._free_at = 0.0
        self._turns = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            client, _ = self._listener.accept()
            threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client: socket.socket) -> None:
        time.sleep(self._round_trip)
        server = socket.create_connection(("127.0.0.1", self._server_port))
        with client, server, contextlib.suppress(OSError):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._reply, args=(server, client), daemon=True).start()
            while request := client.recv(1 << 16):
                time.sleep(self._round_trip)
                server.sendall(request)
            server.shutdown(socket.SHUT_RDWR)

    def _reply(self, server: socket.socket, client: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := server.recv(1 << 18):
                with self._turns:
                    self._free_at = max(self._free_at, time.monotonic()) + len(data) / self._rate
                    self.bytes_carried += len(data)
                    wait = self._free_at - time.monotonic()
                time.sleep(max(wait, 0))
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)
