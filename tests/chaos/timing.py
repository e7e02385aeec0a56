"""The stages that measure time. They mean something only on an idle machine."""

import statistics
import time
from contextlib import ExitStack, closing, contextmanager, nullcontext
from http.client import HTTPConnection

import orjson

from loadtest.bench.rig import Row
from tests.chaos import edits
from tests.chaos.fleet import Fleet, patiently
from tests.chaos.process_control import frozen
from tests.chaos.traffic import Traffic
from tests.support.children import children

RATE = 2_000
ROUNDS = 3
WINDOW_S = 4
MAX_SLOWDOWN = 1.5
EDITS = 10
MAX_REACH_S = 1.0


def latency(directory, seed, kafka, redis):
    """One worker, asked at a steady rate. Each figure is the median of interleaved rounds."""
    conditions = {
        "healthy": nullcontext,
        "Redis frozen": lambda: frozen(redis),
        "Redis killed": lambda: _killed(redis),
        "Kafka frozen": lambda: frozen(kafka),
        "Kafka killed": lambda: _killed(kafka),
    }
    p99s_ms = {name: [] for name in conditions}
    servers = {"redis": redis.url, "kafka": kafka.bootstrap, "namespace": "latency"}
    with Fleet(directory, workers=1, consumers=1, **servers) as fleet:
        fleet.configure()
        for _ in range(ROUNDS):
            # A broker that is still warming up would slow the healthy window, and so flatter the others.
            _p99_ms(fleet.nodes[0])
            for name, condition in conditions.items():
                fleet.settle()
                with condition():
                    p99s_ms[name].append(_p99_ms(fleet.nodes[0]))
    medians = {name: statistics.median(each) for name, each in p99s_ms.items()}
    healthy = medians.pop("healthy")
    return [
        Row(f"Assign p99 at {RATE:,} a second, healthy", f"{healthy:.2f} ms", "", None),
        *(
            Row(
                f"Assign p99, {name}",
                f"{ms:.2f} ms, {ms / healthy:.2f}×",
                f"at most {MAX_SLOWDOWN}×",
                ms <= MAX_SLOWDOWN * healthy,
            )
            for name, ms in medians.items()
        ),
    ]


def reach(directory, seed, kafka, redis):
    """From sending an edit, under load, until every worker's answers carry its version."""
    servers = {"redis": redis.url, "kafka": kafka.bootstrap, "namespace": "reach"}
    taken_s = {"A config change": [], "A halt": []}
    with Fleet(directory, nodes=2, consumers=1, **servers) as fleet, ExitStack() as stack:
        fleet.configure()
        fleet.settle()
        probes = [
            stack.enter_context(closing(each)) for node in fleet.nodes for each in _to_each_worker(node)
        ]
        stack.enter_context(Traffic(fleet.nodes, seed, RATE))
        for turn in range(EDITS):
            node = fleet.nodes[turn % 2]
            for name in taken_s:
                config = edits.read(node)
                started = time.monotonic()
                if name == "A halt":
                    edits.halt(node)
                else:
                    edits.put(node, edits.restart(config)).raise_for_status()
                for probe in probes:
                    while _assign(probe, unit="probe", expose=False)["config_version"] <= config["version"]:
                        assert time.monotonic() < started + 60, "a worker never took the edit"
                        time.sleep(0.005)
                taken_s[name].append(time.monotonic() - started)
    return [
        Row(
            f"{name} reaches all {len(probes)} workers",
            f"{max(each):.2f} s, the slowest of {len(each)}",
            f"within {MAX_REACH_S:g} s",
            max(each) <= MAX_REACH_S,
        )
        for name, each in taken_s.items()
    ]


@contextmanager
def _killed(server):
    server.kill()
    yield
    server.start()


def _assign(connection, **request):
    connection.request("POST", "/v1/assign", orjson.dumps(request))
    response = connection.getresponse()
    body = response.read()
    assert response.status == 200, body
    return orjson.loads(body)


def _p99_ms(node):
    taken_s = []
    with closing(HTTPConnection("127.0.0.1", node.port, timeout=60)) as connection:
        first = time.perf_counter()
        for number in range(RATE * WINDOW_S):
            # A request that a stall held back is timed from when it was due.
            started = first + number / RATE
            if (early_s := started - time.perf_counter()) > 0:
                time.sleep(early_s)
                started = time.perf_counter()
            _assign(connection, unit=number)
            taken_s.append(time.perf_counter() - started)
    return 1000 * statistics.quantiles(taken_s, n=100)[-1]


def _to_each_worker(node):
    """A connection that a worker accepts while the others are suspended stays with it."""
    workers = patiently(lambda: children(node, "worker"))
    for worker in workers:
        others = [other for other in workers if other != worker]
        for other in others:
            other.suspend()
        connection = HTTPConnection("127.0.0.1", node.port, timeout=60)
        _assign(connection, unit="probe", expose=False)
        for other in others:
            other.resume()
        yield connection
