"""`evenhand status`: a node's config and backlog, how far the consumers have got, and the archive's state."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from evenhand_analysis.formatting import instant
from evenhand_service.cli.admin_client import Admin, DataDir, ErrorResponse, Url
from evenhand_service.cli.output import Json, print_json, say

_STALE_MS = 60_000


def status(url: Url = None, data_dir: DataDir = None, as_json: Json = False) -> None:
    """Show a node's config version and age, its backlog, the consumers' lag and the archive's state."""
    admin = Admin(url, data_dir)
    node = admin.call("GET", "/v1/status")
    if node["consumers"] is not None:
        # The node's own status matters most when the store has just gone down.
        with suppress(ErrorResponse):
            node |= admin.call("GET", "/v1/archive/status")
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
    if "archive" in node:
        yield from _describe_archive(node["archive"], now_ms)
    for each in node.get("erasures", []):
        age_s = max(0, now_ms - each["requested_ms"]) / 1000
        what = f"{each['units']:,} of type {each['unit_type']}, for {age_s:,.0f} s ({each['id']})"
        yield "Erasing", f"{what}. Waiting for {each['waiting_for']}"


def _describe_archive(archive: Mapping[str, Any] | None, now_ms: float) -> Iterator[tuple[str, str]]:
    from rich.filesize import decimal

    if archive is None:
        yield "Archive", "unknown, until the consumer of partition 0 reports it"
        return
    held = "nothing compacted yet"
    if archive["events"]:
        dates = f"{_date(archive['first_ms'])} to {_date(archive['last_ms'])}"
        held = f"{archive['events']:,} events in {decimal(archive['size_bytes'])}, dated {dates}"
    age_ms = now_ms - archive["as_of_ms"]
    yield "Archive", held + (f", as of {age_ms / 1000:,.0f} s ago" if age_ms > _STALE_MS else "")
    backlog = f"{decimal(archive['uncompacted_bytes'])} in {archive['uncompacted_files']:,} files"
    yield "Inbox", f"{backlog}, not yet compacted"
    if archive["trimmed_before_ms"]:
        yield "Trimmed", f"events dated before {_date(archive['trimmed_before_ms'])}"
    for name in archive["damaged_files"]:
        yield "Damaged", name
    for task, error in archive["errors"].items():
        yield "Failing", f"{task}: {error}"


def _date(time_ms: int) -> str:
    return instant(time_ms).date().isoformat()
