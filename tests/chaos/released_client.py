"""Calls each server with the released Python client, remote and local, until it is terminated.

It prints a line of JSON for each exposure and event, and exits with an error if a client has lost any.
"""

import itertools
import json
import random
import signal
import sys
import threading

import evenhand

assert not hasattr(evenhand, "__version__"), "this is not the released client"
units, urls = int(sys.argv[1]), sys.argv[2:]
clients = [evenhand.Client(url, local=local, deadline_s=10) for url in urls for local in (False, True)]
assert all(client.wait_until_ready(60) for client in clients)
stopping, rng = threading.Event(), random.Random(1)
signal.signal(signal.SIGTERM, lambda *_: stopping.set())

for number, client in enumerate(itertools.cycle(clients)):
    if stopping.wait(0.02):
        break
    unit = f"u{rng.randrange(units)}"
    answer = client.assign(unit, id=f"released-{number}")
    if answer.fallback:
        assert client.stats.config_version is None, f"a local client fell back: {answer.fallback}"
        continue
    arms = [f"{a.experiment}:{a.phase}:{a.arm}" for a in answer.layers.values() if a.reason == "assigned"]
    shared = {"unit": unit, "time": json.loads(answer.exposure)["time"]}
    purchase = shared | {"type": "purchase", "id": f"released-{number}", "value": rng.getrandbits(9)}
    client.track(**purchase)
    print(json.dumps(shared | {"type": "exposure", "id": f"released-{number}", "arms": arms}))
    print(json.dumps(purchase), flush=True)

for client in clients:
    assert client.flush(60) and not client.stats.dropped, client.stats
print(json.dumps({"versions": [client.stats.config_version for client in clients[1::2]]}))
