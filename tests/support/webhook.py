"""A webhook receiver on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def receiver(answer=lambda post: 204):
    """Yields its `url`, its `posts`, and the bodies that it `accepted`. Its `answer` gives each status."""
    state = SimpleNamespace(posts=[], accepted=[], answer=answer)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["Content-Length"]))
            post = SimpleNamespace(data=data, body=json.loads(data), headers=dict(self.headers))
            state.posts.append(post)
            if (status := state.answer(post)) < 300:
                state.accepted.append(post.body)
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}/secret-path"
        try:
            yield state
        finally:
            server.shutdown()
