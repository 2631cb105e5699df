"""A chat server on loopback that answers as a test tells it to."""

import json
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit


def says(content=None, finish_reason="stop", **fields):
    message = {"role": "assistant", "content": content, **fields}
    return 200, {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}


def fails(status, words="no", **headers):
    return status, {"error": {"message": words}}, {"retry-after-ms": "1", **headers}


def drips():
    """An answer that never ends, and never falls silent."""
    return 200, (time.sleep(0.02) or b" " for _ in range(3000))


def in_turn(*replies, then=None):
    """A server's answers: words, or whole responses."""
    remaining = iter(replies)
    return lambda _: says(reply) if isinstance(reply := next(remaining, then), str) else reply


@contextmanager
def chat_server(answer, tls=None):
    """`answer(body)` gives a status, a body and perhaps headers; or None to drop the connection.

    A body is a JSON value, bytes, or an iterator of bytes that are sent as they come. `tls` is an SSLContext.
    """

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            seen.requests.append(body)
            seen.keys.add(self.headers["authorization"])
            seen.proxy_logins.add(self.headers["proxy-authorization"])
            seen.paths.add(self.path)
            reply = answer(body) if urlsplit(self.path).path == "/v1/chat/completions" else fails(404)
            if reply is None:
                self.close_connection = True
                return
            status, payload, *headers = reply
            if isinstance(payload, Iterator):
                framing, self.close_connection = {"connection": "close"}, True
            else:
                payload = [payload if isinstance(payload, bytes) else json.dumps(payload).encode()]
                framing = {"content-length": len(payload[0])}
            with suppress(OSError):
                self.send_response(status)
                for name, value in dict(*headers, **framing).items():
                    self.send_header(name, value)
                self.end_headers()
                for piece in payload:
                    self.wfile.write(piece)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, *_):
            """A client that gave up is no news."""

    with Server(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/v1"
        seen = SimpleNamespace(url=url, requests=[], keys=set(), paths=set(), proxy_logins=set())
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield seen
        finally:
            server.shutdown()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
