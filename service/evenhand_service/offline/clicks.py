"""Graded labels from impressions and clicks, in a table or in the archive."""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from evenhand.config.model import DEFAULT_UNIT_TYPE
from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand.versions.model import Phase, Version
from evenhand_analysis.formatting import count
from evenhand_analysis.offline.click_labels import MIN_SEARCHES, ClickReport, Unidentified, label
from evenhand_analysis.offline.unshrunk import ClickGrade
from evenhand_service.history.reading import read_archive
from evenhand_service.offline import Progress, silent
from evenhand_service.offline.click_events import Impressions
from evenhand_service.offline.click_log import COLUMNS, ClickLog, archive_rows, table_rows
from evenhand_service.offline.outputs import qrels_path, write_labels
from evenhand_service.results.reports import find_phase
from evenhand_service.runtime.settings import Settings
from evenhand_service.tables.options import ReadOptions
from evenhand_service.tables.reader import Data, Table

Output = str | os.PathLike[str] | None

_REQUIRED = ("query", "item", "position", "clicked")
_BIAS_RANGE = 1e-6, 1e6


class ClickLabels(NamedTuple):
    grades: dict[str, dict[str, float]]
    """By query, then by item. An item that is absent is unjudged. Each grade is a `ClickGrade`."""
    report: ClickReport


def labels_from_table(
    data: Data,
    out: Output = None,
    *,
    query: str | None = None,
    item: str | None = None,
    position: str | None = None,
    clicked: str | None = None,
    ranker: str | None = None,
    time: str | None = None,
    impressions: str | None = None,
    randomised: bool = False,
    pool_days: bool = False,
    bias: Sequence[float] | None = None,
    min_searches: int = MIN_SEARCHES,
    progress: Progress = silent,
    **options: Unpack[ReadOptions],
) -> ClickLabels:
    """Labels from files or a data frame with a row for each impression, also written as qrels to any `out`.

    Raises `InvalidInput`, which is an `Unidentified` if the log cannot tell position bias from relevance.
    """
    given = dict(zip(COLUMNS, (query, item, position, clicked, ranker, time, impressions), strict=True))
    table = Table(data, [*filter(None, given.values()), *chain(*COLUMNS.values())], options)
    _check(out, bias, [source.path for source in table.sources])
    columns = {}
    for role, names in COLUMNS.items():
        unclaimed = (name for name in names if name not in given.values() and table.has(name))
        if (name := given[role] or next(unclaimed, None)) or role in _REQUIRED:
            columns[role] = name or role
    if pool_days:
        columns.pop("time", None)
    log = ClickLog.of(table_rows(table, columns, progress))
    progress("Estimating position bias", None)
    try:
        return _labels(log, out, randomised, bias, min_searches, [], {})
    except Unidentified as error:
        if randomised or "ranker" in columns:
            raise
        raise Unidentified(
            f"{error} The table has no `ranker` column. Name one with --ranker, or give --randomised if the"
            " rows come from a test whose rankers each keep to one order."
        ) from None


def labels_from_archive(
    out: Output = None,
    *,
    experiments: Sequence[str] = (),
    since_ms: int = 0,
    where: Mapping[str, str] | None = None,
    impression_event: str = "impression",
    click_event: str = "click",
    query: str | None = None,
    position: str | None = None,
    unit_type: str | None = None,
    randomised: bool = False,
    pool_days: bool = False,
    bias: Sequence[float] | None = None,
    min_searches: int = MIN_SEARCHES,
    wait_s: float = 60,
    progress: Progress = silent,
    **settings: Any,
) -> ClickLabels:
    """The same from a server's events. `settings`, such as `data_dir`, find its archive."""
    _check(out, bias, [])
    left_out = Counter[str]()
    with read_archive(Settings.load(**settings), wait_s, partial(progress, "Reading the archive")) as archive:
        phases = _phases(archive.version, experiments, since_ms)
        unit_type = unit_type or (phases[-1].unit_type if experiments and phases else DEFAULT_UNIT_TYPE)
        events = Impressions(
            impression_event,
            click_event,
            query or "query",
            position or "position",
            unit_type,
            [phase for phase in phases if phase.unit_type == unit_type],
            bool(experiments),
            where or {},
            since_ms,
        )
        log = ClickLog.of(archive_rows(batch, pool_days) for batch in events.batches(archive, left_out))
    notes = _unusable(events, left_out)
    if lost := sum(each.records for each in archive.snapshot.missing):
        notes.append(f"Left out {count(lost, 'record')} that the archive has lost.")
    if not log.counts.clicks.any():
        raise InvalidInput(" ".join([_nothing_usable(events, log, experiments), *notes]))
    progress("Estimating position bias", None)
    return _labels(log, out, randomised, bias, min_searches, notes, +left_out)


def _check(out: Output, bias: Sequence[float] | None, inputs: list[Path]) -> None:
    if bias is not None and not (
        len(bias) and all(_BIAS_RANGE[0] <= each <= _BIAS_RANGE[1] for each in bias)
    ):
        raise InvalidInput("--bias needs a positive number for each position, as in 1,0.6,0.45.")
    if out is not None:
        qrels_path(out, [path for path in inputs if path.exists()], "clicks")


def _labels(
    log: ClickLog,
    out: Output,
    randomised: bool,
    bias: Sequence[float] | None,
    min_searches: int,
    notes: list[str],
    left_out: Mapping[str, int],
) -> ClickLabels:
    pairs, values, errors, report = label(
        log.counts, randomised=randomised, bias=bias, min_searches=min_searches
    )
    grades = log.by_query(pairs, list(map(ClickGrade.of, values.tolist(), *errors.T.tolist())))
    if out is not None:
        write_labels(out, grades, "clicks", report.summary.removesuffix("."))
    fields = {"notes": [*report.notes, *notes], "left_out": {**report.left_out, **left_out}}
    return ClickLabels(grades, report.model_copy(update=fields))


def _phases(version: Version, experiments: Sequence[str], since_ms: int) -> list[Phase]:
    """A bandit's arms are left out, because their chances follow the context and the hour."""
    phases = [each for each in version.phases if not each.draws_per_request]
    for name in experiments:
        find_phase(version, name, None)
        if not any(each.experiment == name for each in phases):
            raise InvalidInput(f"{name} is a bandit. Name an A/B test or an interleaving.")
    return [
        each
        for each in phases
        if (each.ended_ms or math.inf) > since_ms and (not experiments or each.experiment in experiments)
    ]


def _unusable(events: Impressions, left_out: Counter[str]) -> list[str]:
    lacking = {
        "no_request": "`request`",
        "no_item": "`item`",
        "no_query": f"property {show(events.query)}, on it or on its request's exposure",
        "no_position": f"whole number in the property {show(events.position)}",
    }
    notes = [
        f"Left out {count(left_out[reason], 'impression')} with no {what}."
        for reason, what in lacking.items()
        if left_out[reason]
    ]
    if clicks := left_out["unmatched_clicks"]:
        notes.append(
            f"Left out {count(clicks, 'click')} with no impression of the same unit, request and item."
        )
    return notes


def _nothing_usable(events: Impressions, log: ClickLog, experiments: Sequence[str]) -> str:
    chosen = " among those chosen" if experiments or events.where or events.since_ms else ""
    if len(log.queries):
        return (
            f"No impression{chosen} has a {show(events.click)} event with its unit, `request` and `item`. "
            "Send those, or name another type with --click-event."
        )
    return (
        f"The archive has no usable {show(events.impression)} event of a {events.unit_type}{chosen}. Send "
        f"one for each item shown, with `request`, `item` and the properties {show(events.query)} and "
        f"{show(events.position)}, or name another type with --impression-event."
    )
