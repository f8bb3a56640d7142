"""An OpenAI-compatible server on loopback that does as each test says."""

import json
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(body)
            server.times.append(time.monotonic())
            server.keys.add(self.headers["Authorization"])
            server.paths.add(self.path)
            server.last_headers = self.headers
            server.active += 1
            server.most_active = max(server.most_active, server.active)
            number = len(server.requests)
        result = server.behaviour(body, number)
        if isinstance(result, Iterator):
            self.send_response(200)
            self.end_headers()
            return self.wfile.writelines(result)
        status, content, headers = (*result, {})[:3] if isinstance(result, tuple) else (200, result, {})
        content = (content if isinstance(content, str) else json.dumps(content)).encode()
        with server.lock:
            server.active -= 1
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)


class Server(ThreadingHTTPServer):
    request_queue_size = 64  # with the default of 5, a further connection is dropped and tried again after a second


@pytest.fixture
def server(monkeypatch):
    """Set `behaviour(body, number)`, which returns a body, an iterator of its bytes, or (status, body[, headers])."""
    # It speaks plain HTTP, and each client would take long to load the system's certificates.
    monkeypatch.setattr("ssl.SSLContext.load_verify_locations", lambda *_, **__: None)
    with Server(("127.0.0.1", 0), Handler) as running:
        running.lock, running.requests, running.times, running.keys = threading.Lock(), [], [], set()
        running.paths = set()
        running.active = running.most_active = 0
        running.url = f"http://127.0.0.1:{running.server_port}/v1"
        running.handle_error = lambda *arguments: None  # clients are killed and time out on purpose
        threading.Thread(target=running.serve_forever, args=(0.02,), daemon=True).start()
        yield running
        running.shutdown()
