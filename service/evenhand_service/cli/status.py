"""`evenhand status`: a node's config and backlog, and how far the consumers have got."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from evenhand_service.cli.admin_client import Admin, DataDir, Url
from evenhand_service.cli.output import Json, print_json, say


def status(url: Url = None, data_dir: DataDir = None, as_json: Json = False) -> None:
    """Show a node's config version and age, its backlog, and the consumers' lag."""
    node = Admin(url, data_dir).call("GET", "/v1/status")
    if as_json:
        print_json(node)
        return
    for label, text in describe(node, now_ms=time.time() * 1000):
        say(f"{label:<10} {text}")


def describe(node: Mapping[str, Any], *, now_ms: float) -> Iterator[tuple[str, str]]:
    from rich.filesize import decimal

    yield "Mode", node["mode"]
    for worker in node["workers"]:
        config = f"config version {worker['config_version']}" if worker["config_version"] else "no config yet"
        yield f"Worker {worker['worker']}", f"{config}, confirmed {worker['config_age_s']:,.1f} s ago"
    yield "Backlog", f"{decimal(node['journal_backlog_bytes'])} of {decimal(node['journal_quota_bytes'])}"
    if (consumers := node["consumers"]) is None:
        yield "Consumers", f"unknown. {node['store_error']}"
        return
    lag = f"{consumers['lag_events']:,} events behind"
    if missing := consumers["missing_partitions"]:
        yield (
            "Consumers",
            f"no summary for {len(missing)} of {consumers['partitions']} partitions. "
            "Check that a consumer is running, and read its log.",
        )
    elif consumers["as_of_ms"] is None:
        yield "Consumers", f"{lag}, and not yet caught up"
    else:
        yield "Consumers", f"{lag}, complete as of {max(0, now_ms - consumers['as_of_ms']) / 1000:,.1f} s ago"
    yield "Lost", f"{consumers['lost_events']:,} events"
    yield "Unlogged", f"{consumers['unlogged_exposures']:,} exposures"
    yield "Dropped", f"{consumers['dropped_events']:,} events, by callers"
