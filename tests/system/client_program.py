"""A user of the client, which test_packaging.py runs in a fresh environment. It prints what it was served."""

# ruff: noqa: E402
import os
import sys

# Hide what Windows lacks, before anything can import it.
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
for name in ("fork", "register_at_fork", "getuid", "uname"):
    vars(os).pop(name, None)

import asyncio
import importlib
import json
import pkgutil
import socket
import time
from dataclasses import asdict
from datetime import datetime, timezone
from urllib.request import ProxyHandler, build_opener

import evenhand
from evenhand.versions import public_snapshot

for module in pkgutil.walk_packages(evenhand.__path__, "evenhand."):
    importlib.import_module(module.name)

URL = sys.argv[1]
calls = []


async def result(answer):
    return await answer if asyncio.iscoroutine(answer) else answer


async def serve(client):
    assert await result(client.wait_until_ready(30))
    for _ in range(20):
        number = len(calls)
        unit, item = f"u{number}", [int, str, "é{}".format][number % 3]
        attributes = {"country": "DE", "build": 395 + number % 20}
        assign = {"units": {"user": unit, "device": number}, "attributes": attributes}
        rankings = {"sparse": [*map(item, [1, 2, 3, 4])], "dense": [*map(item, [1, 5, 2, 6])]}
        interleave = {"experiment": "blend", "unit": unit, "request": f"r{number}", "rankings": rankings}
        params, page = await result(client.assign(**assign)), await result(client.interleave(**interleave))
        assert (params.fallback, page.fallback) == (None, None)
        client.track("click", unit, request=params.id, time=datetime.now(timezone.utc))
        layers = {name: asdict(layer) for name, layer in params.layers.items()}
        items = list(zip(page.items, page.arms, strict=True))
        calls.append({"assign": assign, "layers": layers, "interleave": interleave, "items": items})
    client.track("view", "u1", time=time.strftime("%Y-%m-%dT%H:%M:%S.5Z", time.gmtime()))
    assert await result(client.flush(30))
    assert (client.stats.queued, client.stats.dropped) == (0, 0)
    await result(client.close())


def error_of(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except ValueError as error:
        return str(error)
    raise AssertionError(f"{arguments} {keywords} was accepted")


for kind in (evenhand.Client, evenhand.AsyncClient):
    for local in (False, True):
        asyncio.run(serve(kind(URL, local=local, deadline_s=30)))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = kind(f"http://127.0.0.1:{silent.getsockname()[1]}", deadline_s=0.01)
        assert "deadline_s" in asyncio.run(result(client.assign("u1"))).fallback

with evenhand.Client(URL) as client:
    assert error_of(client.assign, "").startswith("unit must be a string")
    assert error_of(client.assign, "u1", attributes={"a": {}}).startswith("attributes.a must be a string, a")
    assert error_of(client.track, "latency", "u1", value="1").startswith("value must be a valid number")

# A newer server may add fields, but a targeting operator that the client does not know must not be ignored.
with build_opener(ProxyHandler({})).open(f"{URL}/v1/snapshot") as reply:
    body = reply.read()
assert public_snapshot.read(body.replace(b'"phase":', b'"new":1,"phase":')) == public_snapshot.read(body)
assert "regex" in error_of(public_snapshot.read, body.replace(b'"gte":400', b'"gte":400,"regex":"x"'))

print(json.dumps(calls))
