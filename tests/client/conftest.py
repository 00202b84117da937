import re
import select
import socket
import socketserver
import threading
from contextlib import suppress

import pytest
import serving

from qatforge import Client


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with serving.serve(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.url) as client:
        yield client


@pytest.fixture
def model(tmp_path):
    return serving.model_folder(tmp_path / "model")


class Relay(socketserver.ThreadingTCPServer):
    """A bad network between the client and the test's own server."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Link)
        self.url, self.port = f"http://127.0.0.1:{self.server_address[1]}", port
        self.heads = []
        self.faults = []

    def spoil(self, request, *, sent=None, received=None, change=None, times=1):
        """Cut a request after `sent` bytes or its answer after `received`, or `change` that."""
        self.faults += [(request, sent, received, change)] * times

    def requests(self, start):
        return [head for head in self.heads if re.match(start, head)]


class _Link(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.port)) as far:
            near, room, change = self.request, {}, None
            while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                if source is near and re.match(rb"[A-Z]+ /v1/", data):
                    sent, received, change = self._fault(data.partition(b"\r\n\r\n")[0].decode())
                    room = {near: sent, far: received}
                if source is far and change:
                    data = change(data)
                left = room.get(source)
                (far if source is near else near).sendall(data[:left])
                if left is not None:
                    if len(data) >= left:
                        return
                    room[source] -= len(data)

    def _fault(self, head):
        self.server.heads.append(head)
        for fault in self.server.faults:
            if re.match(fault[0], head):
                self.server.faults.remove(fault)
                return fault[1:]
        return None, None, None


@pytest.fixture
def relay(server):
    with Relay(server.port) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.02,)).start()
        yield relay
        relay.shutdown()
    assert not relay.faults, "a planned fault never happened"
