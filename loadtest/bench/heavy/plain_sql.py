"""A ratio metric as an analyst would compute it: one exact DuckDB query over the raw files."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from loadtest.bench.heavy.config import ARMS, Run
from loadtest.bench.rig import WrongAnswer

# Repeats, first exposures and the default cap follow docs/statistics.md. The covariate is that of a
# fortnight's CUPED, which is less work than the product's regression on 84 days.
_QUERY = """
with events as (
    select unit, type = 'exposure' as exposure, epoch_ms(time) as ms,
           case when list_contains(arms, $control) then 0
                when list_contains(arms, $treatment) then 1 end as arm
    from read_parquet($files, hive_partitioning = false)
    where type in ('exposure', $type) and time >= to_timestamp($since_ms / 1000) and epoch_ms(time) < $end_ms
    qualify id is null or ms - lag(ms, 1, 0) over (partition by unit, type, id order by ms) > $fortnight_ms
), members as (
    select unit, arg_min(arm, ms) as arm, min(ms) as since from events where arm is not null group by unit
), totals as (
    select any_value(members.arm) as arm,
           count(*) filter (not exposure and ms >= since) as a, count(events.arm) as b,
           count(*) filter (not exposure and since - ms between 60001 and $fortnight_ms) as earlier_a,
           count(*) filter (exposure and since - ms between 60001 and $fortnight_ms) as earlier_b
    from members join events using (unit) group by unit
), capped as (
    select arm, b, least(1, 1000 / greatest(a, b)) as scale, a * scale as y, b * scale as d,
           least(1, 1000 / greatest(earlier_a, earlier_b, 1)) as earlier_scale,
           earlier_a * earlier_scale as x, earlier_b * earlier_scale as e
    from totals
)
select count(*), sum(b), sum(y), sum(d), sum(y * y), sum(y * d), sum(d * d),
       [sum(x), sum(e), sum(x * x), sum(x * e), sum(e * e), sum(y * x), sum(y * e), sum(d * x), sum(d * e)]
from capped group by arm order by arm
"""
_FORTNIGHT_MS = 14 * 86_400_000


class Sums(NamedTuple):
    """Of one arm. `y` is a unit's capped events, and `d` its capped exposures."""

    units: int
    exposures: int
    y: float
    d: float
    yy: float
    yd: float
    dd: float
    covariate: list[float]

    @property
    def ratio(self) -> float:
        return self.y / self.d

    @property
    def variance(self) -> float:
        """Of the ratio, by the delta method."""
        residuals = self.yy - 2 * self.ratio * self.yd + self.ratio**2 * self.dd
        return residuals / self.d**2 * self.units / (self.units - 1)


def per_exposure(files: list[Path], run: Run, event: str, scratch: Path) -> dict[str, Sums]:
    """The sums of `{ratio: [event, exposure]}`, by arm."""
    values = {arm: run.label(arm) for arm in ARMS} | {
        "files": [str(path) for path in files],
        "type": event,
        "since_ms": run.started_ms - 2 * _FORTNIGHT_MS,
        "end_ms": run.ended_ms or 2**62,
        "fortnight_ms": _FORTNIGHT_MS,
    }
    with duckdb.connect(config={"temp_directory": str(scratch / "duckdb")}) as connection:
        connection.execute("set enable_progress_bar = false")
        rows = connection.execute(_QUERY, values).fetchall()
    return {arm: Sums(*row) for arm, row in zip(ARMS, rows, strict=True)}


def check(report: dict[str, Any], metric: str, sums: dict[str, Sums]) -> None:
    """The units, exposures, values and standard error must all be the query's."""
    result = report["metrics"][metric]
    comparison = result["comparisons"][ARMS[1]]
    unadjusted = comparison["cuped"]["unadjusted"] if comparison["cuped"] else comparison
    pairs = {"se": (unadjusted["se"], math.sqrt(sum(each.variance for each in sums.values())))}
    for arm, own in sums.items():
        pairs[f"{arm} units"] = result["units"][arm], own.units
        pairs[f"{arm} exposures"] = report["arms"][arm]["exposures"], own.exposures
        pairs[f"{arm} value"] = result["values"][arm], own.ratio
    if wrong := {name: pair for name, pair in pairs.items() if not math.isclose(pair[0] or 0, pair[1])}:
        raise WrongAnswer(f"{metric} of {report['experiment']} differs from plain SQL's: {wrong}")
