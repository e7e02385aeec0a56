"""One worker beside Flagr on the same core, in interleaved rounds, with every record checked in Kafka.

Work put off until after a round still counts: the processor time that a server spends on delivering the
rest of its records is added to the round's length.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import median
from typing import NamedTuple

import psutil

from loadtest.bench import flagr, wrk
from loadtest.bench.rig import LAYERS, Bench, Row, WrongAnswer, cpu_s, on_core, ten_layers
from loadtest.bench.servers import Namespace, Servers, servers
from loadtest.bench.throughput import Round, assign_load, embedded_round
from tests.support.children import children
from tests.support.waiting import eventually


class Case(NamedTuple):
    server: str
    layers: int
    caller: str = "traced"


_CALLERS = {"traced": {}, "new connections": {"keep_alive": False}}
_JOURNAL_ONLY, _NO_RECORDS = Case("Evenhand, journal only", LAYERS), Case("Flagr, no records", LAYERS)
_RATIOS = (
    ("One layer, to Kafka", Case("Evenhand", 1), Case("Flagr", 1), 2.5),
    ("Ten layers, to Kafka", Case("Evenhand", LAYERS), Case("Flagr", LAYERS), 7),
    *(
        (
            f"{title}, to Kafka, a new connection for each request",
            Case("Evenhand", layers, "new connections"),
            Case("Flagr", layers, "new connections"),
            times,
        )
        for title, layers, times in (("One layer", 1, 1.2), ("Ten layers", LAYERS, 2.5))
    ),
    ("Ten layers, journalled; Flagr recording nothing", _JOURNAL_ONLY, _NO_RECORDS, 2),
    ("Ten layers, to Kafka; Flagr recording nothing", Case("Evenhand", LAYERS), _NO_RECORDS, 2),
)


def measure(bench: Bench) -> Iterator[Row]:
    with servers(bench) as shared:
        rounds = interleaved(bench, _contenders(bench, shared))
    rate = {case: median(each.rate for each in found) for case, found in rounds.items()}
    p99 = {case: median(each.p99_ms for each in found) for case, found in rounds.items()}
    bench.found["worker to Kafka"] = rate[Case("Evenhand", LAYERS)]

    for title, own, peer, times in _RATIOS:
        if ours := rate.get(own):
            theirs = rate.get(peer)
            beside = f"Flagr {theirs:,.0f} ({ours / theirs:.2f}×)" if theirs else "no --flagr given"
            yield Row(
                title, f"{ours:,.0f} requests/s; {beside}", f"{times}×", theirs and ours >= times * theirs
            )
    for title, layers in (("one layer", 1), ("ten layers", LAYERS)):
        ours, theirs = p99[Case("Evenhand", layers)], p99.get(Case("Flagr", layers))
        result = f"{ours:.1f} ms" + (f"; Flagr {theirs:.1f} ms" if theirs else "")
        yield Row(f"p99 at saturation, {title}, to Kafka", result, "a quarter", theirs and 4 * ours <= theirs)


def interleaved(bench: Bench, contenders: dict[Case, Callable[[], Round]]) -> dict[Case, list[Round]]:
    """Two rounds of the first contender warm Kafka's compiler, and are left out."""
    for _ in range(2):
        next(iter(contenders.values()))()
    rounds: dict[Case, list[Round]] = {case: [] for case in contenders}
    for number in range(1, bench.rounds + 1):
        for case, contender in contenders.items():
            rounds[case].append(found := contender())
            title = f"{case.server}, {case.layers} layers, {case.caller}"
            bench.say(f"round {number}, {title}: {found.rate:,.0f}/s, p99 {found.p99_ms} ms")
    return rounds


def _contenders(bench: Bench, shared: Servers) -> dict[Case, Callable[[], Round]]:
    contenders = {}
    for layers in (1, LAYERS):
        ours, theirs = assign_load(bench, layers), flagr.load(bench.scratch, layers)
        for caller, options in _CALLERS.items():
            load = replace(ours, **options)
            contenders[Case("Evenhand", layers, caller)] = partial(to_kafka, bench, shared, layers, load)
            if bench.flagr:
                load = replace(theirs, **options)
                contenders[Case("Flagr", layers, caller)] = partial(_flagr, bench, shared, layers, load)
    if bench.flagr:
        contenders[_JOURNAL_ONLY] = partial(embedded_round, bench, ours, 1)
        contenders[_NO_RECORDS] = partial(_flagr, bench, None, LAYERS, theirs)
    return contenders


def to_kafka(bench: Bench, shared: Servers, layers: int, load: wrk.Load, records: int = 1) -> Round:
    with shared.namespace() as namespace, namespace.node(bench, ten_layers(layers)) as server:
        return _delivered(bench, server.url, load, children(server, "worker")[0], namespace, records)


def _flagr(bench: Bench, shared: Servers | None, layers: int, load: wrk.Load) -> Round:
    assert bench.flagr
    if shared is None:
        with on_core(bench.server_core):
            peer = flagr.Flagr(bench.flagr, bench.scratch, layers).start()
        with peer:
            wrk.run(peer.url, load, 1)
            run = wrk.run(peer.url, load, bench.seconds)
        return Round(run.rate, run.p99_ms)
    with shared.namespace() as namespace:
        with on_core(bench.server_core):
            peer = flagr.Flagr(
                bench.flagr, bench.scratch, layers, shared.kafka.bootstrap, namespace.topic.name
            ).start()
        with peer:
            return _delivered(bench, peer.url, load, psutil.Process(peer.pid), namespace, layers)


def _delivered(
    bench: Bench, url: str, load: wrk.Load, server: psutil.Process, namespace: Namespace, each: int
) -> Round:
    """A second's warm-up, then the round. A request makes `each` records."""
    requests = 0
    for seconds in (1, bench.seconds):
        run = wrk.run(url, load, seconds)
        requests += run.requests
        busy_s = cpu_s(server)
        try:
            eventually(lambda least=requests * each: namespace.records() >= least, timeout_s=60)
        except AssertionError:
            raise WrongAnswer(
                f"{requests * each} records were due, and Kafka has {namespace.records()}"
            ) from None
    seconds = run.seconds + cpu_s(server) - busy_s
    # wrk hangs up on the requests in flight, which may be recorded though it never saw their replies.
    if (landed := namespace.records()) > (requests + 2 * load.connections) * each:
        raise WrongAnswer(f"{requests * each} records were due, and Kafka has {landed}")
    return Round(run.requests / seconds, run.p99_ms)
