"""A proxy in front of a real worker, which can misbehave as networks and proxies do."""

import threading
from collections import deque
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Relay(ThreadingHTTPServer):
    """A request meets the next of `script`, or else `behaviour`: a function of the handler."""

    request_queue_size = 128
    tls = None

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.behaviour, self.script, self.seen = forward, deque(), []
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def get_request(self):
        connection, address = super().get_request()
        return self.tls.wrap_socket(connection, server_side=True) if self.tls else connection, address

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            super().handle()

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        (self.server.script.popleft() if self.server.script else self.server.behaviour)(self)

    do_GET = do_POST

    def ask_upstream(self):
        with closing(HTTPConnection("127.0.0.1", self.server.upstream_port, timeout=30)) as upstream:
            upstream.request(self.command, self.path, self.body, dict(self.headers))
            reply = upstream.getresponse()
            self.server.seen.append((self.path, self.body, reply.status))
            return reply.status, reply.read(), reply.getheader("etag")

    def reply(self, status, body=b"", etag=None):
        self.send_response(status)
        self.send_header("content-length", len(body))
        if etag:
            self.send_header("etag", etag)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def forward(handler):
    handler.reply(*handler.ask_upstream())


def answer(status, body=b""):
    return lambda handler: handler.reply(status, body)


def hang_up(handler):
    handler.close_connection = True


def lose_the_reply(handler):
    handler.ask_upstream()
    hang_up(handler)


def answer_and_hang_up(handler):
    forward(handler)
    hang_up(handler)


def stall(handler):
    """The worker answers, and the client hears of it only once the relay is released."""
    reply = handler.ask_upstream()
    handler.server.released.wait()
    handler.reply(*reply)


def drip(handler):
    """A reply that never ends, and never pauses for long enough to time a read out."""
    handler.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: 1000000\r\n\r\n")
    while not handler.server.released.wait(0.005):
        handler.wfile.write(b" ")
    hang_up(handler)
