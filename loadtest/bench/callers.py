"""Other ways to call one worker with ten layers, each beside the usual one, with records checked in Kafka."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import median

from evenhand_service.api.ofrep import BULK_PATH
from loadtest.bench import wrk
from loadtest.bench.peer import Case, interleaved, to_kafka
from loadtest.bench.rig import LAYERS, UNITS, Bench, Row, attributes_of, unit_id
from loadtest.bench.servers import servers
from loadtest.bench.throughput import assign_load


def measure(bench: Bench) -> Iterator[Row]:
    plain, last = assign_load(bench, LAYERS), LAYERS - 1
    contexts = ({"context": {"targetingKey": u, **attributes_of(u)}} for u in map(unit_id, range(UNITS)))
    bulk = wrk.Load(
        BULK_PATH, wrk.write_bodies(bench.scratch / "contexts", contexts), 200, f'"experiment":"exp-{last}-'
    )
    loads = {
        "traced": plain,
        "chunked": replace(plain, chunked=True),
        "untraced": replace(plain, traced=False),
        "one flag": replace(bulk, path=f"{BULK_PATH}/model-{last}"),
        "bulk": bulk,
    }
    with servers(bench) as shared:
        contenders = {
            Case("Evenhand", LAYERS, name): partial(
                to_kafka, bench, shared, LAYERS, load, int(load is not bulk)
            )
            for name, load in loads.items()
        }
        rounds = interleaved(bench, contenders)
    rate = {case.caller: median(each.rate for each in found) for case, found in rounds.items()}

    def result(name: str, beside: str) -> str:
        return (
            f"{rate[name]:,.0f} requests/s; {beside} {rate[beside]:,.0f} ({rate[name] / rate[beside]:.2f}×)"
        )

    yield Row(
        "A chunked body", result("chunked", "traced"), "0.85×", rate["chunked"] >= 0.85 * rate["traced"]
    )
    yield Row("Headers that repeat byte for byte", result("untraced", "traced"))
    met = rate["bulk"] >= min(30_000, 0.6 * rate["one flag"])
    yield Row("OFREP bulk, ten parameters", result("bulk", "one flag"), "30,000, or 0.6×", met)
