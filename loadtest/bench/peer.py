"""One worker beside Flagr on the same core, in interleaved rounds, with every record checked in Kafka.

Work put off until after a round still counts: the processor time that a server spends on delivering the
rest of its records is added to the round's length.
"""

from collections.abc import Iterator
from functools import partial
from statistics import median

import psutil

from loadtest.bench import flagr, wrk
from loadtest.bench.rig import LAYERS, Bench, Row, WrongAnswer, cpu_s, on_core, ten_layers
from loadtest.bench.servers import Namespace, Servers, servers
from loadtest.bench.throughput import Round, assign_load, embedded_round
from tests.support.children import children
from tests.support.waiting import eventually


def measure(bench: Bench) -> Iterator[Row]:
    with servers(bench) as shared:
        contenders = {
            ("Evenhand", n): partial(_evenhand, bench, shared, n, assign_load(bench, n)) for n in (1, LAYERS)
        }
        if bench.flagr:
            loads = {layers: flagr.load(bench.scratch, layers) for layers in (1, LAYERS)}
            contenders |= {("Flagr", n): partial(_flagr, bench, shared, n, load) for n, load in loads.items()}
            contenders["Evenhand, journal only", LAYERS] = partial(
                embedded_round, bench, assign_load(bench, LAYERS), 1
            )
            contenders["Flagr, no records", LAYERS] = partial(_flagr, bench, None, LAYERS, loads[LAYERS])
        rounds: dict[tuple[str, int], list[Round]] = {key: [] for key in contenders}
        # The first round warms Kafka's compiler, and is left out.
        for number in range(bench.rounds + 1):
            for key, contender in contenders.items():
                found = contender()
                rounds[key] += [found] * bool(number)
                bench.say(
                    f"round {number}, {key[0]}, {key[1]} layers: {found.rate:,.0f}/s, p99 {found.p99_ms} ms"
                )
    rate = {key: median(each.rate for each in found) for key, found in rounds.items()}
    p99 = {key: median(each.p99_ms for each in found) for key, found in rounds.items()}
    bench.found["worker to Kafka"] = rate["Evenhand", LAYERS]

    for title, layers, own, peer, times in (
        ("One layer, to Kafka", 1, "Evenhand", "Flagr", 2),
        ("Ten layers, to Kafka", LAYERS, "Evenhand", "Flagr", 4),
        (
            "Ten layers, journalled; Flagr recording nothing",
            LAYERS,
            "Evenhand, journal only",
            "Flagr, no records",
            2,
        ),
        ("Ten layers, to Kafka; Flagr recording nothing", LAYERS, "Evenhand", "Flagr, no records", 2),
    ):
        if ours := rate.get((own, layers)):
            theirs = rate.get((peer, layers))
            beside = f"Flagr {theirs:,.0f} ({ours / theirs:.2f}×)" if theirs else "no --flagr given"
            yield Row(
                title, f"{ours:,.0f} requests/s; {beside}", f"{times}×", theirs and ours >= times * theirs
            )
    for title, layers in (("one layer", 1), ("ten layers", LAYERS)):
        ours, theirs = p99["Evenhand", layers], p99.get(("Flagr", layers))
        result = f"{ours:.1f} ms" + (f"; Flagr {theirs:.1f} ms" if theirs else "")
        yield Row(f"p99 at saturation, {title}, to Kafka", result, "a quarter", theirs and 4 * ours <= theirs)


def _evenhand(bench: Bench, shared: Servers, layers: int, load: wrk.Load) -> Round:
    with shared.namespace() as namespace, namespace.node(bench, ten_layers(layers)) as server:
        return _delivered(bench, server.url, load, children(server, "worker")[0], namespace, 1)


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
            landed = eventually(
                lambda least=requests * each: (n := namespace.records()) >= least and n, timeout_s=60
            )
        except AssertionError:
            raise WrongAnswer(
                f"{requests * each} records were due, and Kafka has {namespace.records()}"
            ) from None
    # wrk hangs up on the requests in flight, which may be recorded though it never saw their replies.
    if landed > (requests + 2 * load.connections) * each:
        raise WrongAnswer(f"{requests * each} records were due, and Kafka has {landed}")
    return Round(run.requests / (run.seconds + cpu_s(server) - busy_s), run.p99_ms)
