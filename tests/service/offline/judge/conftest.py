import json
import math
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from evenhand_service.offline.judge import asking
from tests.service.offline.given import text


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(asking, "FIRST_BACKOFF_S", 0.001)


@pytest.fixture
def collection(tmp_path):
    """Two runs of two topics. Their pool has seven pairs, and a document's text ends in its number."""

    def run(name, **lists):
        lines = (f"{t} Q0 d{d} {r} {9 - r} x\n" for t, ds in lists.items() for r, d in enumerate(ds, 1))
        return text(tmp_path / name, "".join(lines))

    documents = "".join(json.dumps({"_id": f"d{i}", "text": f"text {i}"}) + "\n" for i in range(6))
    return SimpleNamespace(
        runs=[run("old.run", q1=[0, 1, 2], q2=[3, 4, 5]), run("new.run", q1=[3, 2, 1], q2=[3, 4, 5])],
        queries=text(tmp_path / "queries.csv", "id,text\nq1,wings\nq2,engines\n"),
        documents=text(tmp_path / "corpus.jsonl", documents),
        output=tmp_path / "model.qrels",
    )


def _completion(probabilities):
    top = [{"token": token, "logprob": math.log(p)} for token, p in probabilities.items()]
    content = max(probabilities, key=probabilities.get)
    logprobs = {"content": [{"token": content, "top_logprobs": top}]}
    choice = {"message": {"content": content}, "logprobs": logprobs}
    return json.dumps({"choices": [choice], "usage": {"total_tokens": 100}})


@pytest.fixture
def serve():
    """Starts a server on loopback, for the failures that a real one does not give on request.

    `answer` takes a request, and returns the probability of each reply, or a status, headers and a body.
    """

    def start(answer):
        requests = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                request = SimpleNamespace(
                    body=body, path=self.path, headers=self.headers, at=time.monotonic()
                )
                request.prompt = body["messages"][0]["content"]
                requests.append(request)
                reply = answer(request)
                status, headers, content = reply if type(reply) is tuple else (200, {}, _completion(reply))
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(content.encode())

            def log_message(self, *_):
                pass

        server = servers.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        servers.callback(server.shutdown)
        return SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}/v1", requests=requests)

    with ExitStack() as servers:
        yield start
