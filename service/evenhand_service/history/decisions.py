"""A bandit's decisions in SQL, and the events that are credited to them.

An event is credited to the decision of its unit whose `id` is its `request`. The order in which their
records arrived does not matter.
"""

from collections.abc import Iterable, Iterator, Sequence

from evenhand_analysis.aggregates.measures import CREDIT_MS, MAX_SKEW_MS, PhaseSpec
from evenhand_service.history import filters
from evenhand_service.history.cohorts import NEVER, VALUE, Cohort
from evenhand_service.history.sql import before, one_of, since, text
from evenhand_service.pipeline.archive.horizon import first_ms
from evenhand_service.pipeline.archive.snapshot import Shard, Snapshot


class Decisions:
    """Those of a stretch of a phase. The other queries read `query` as the table `decisions`."""

    def __init__(self, snapshot: Snapshot, spec: PhaseSpec, since_ms: int = 0, until_ms: int = NEVER) -> None:
        self._snapshot, self._spec = snapshot, spec
        self.since_ms = max(since_ms, first_ms(spec.started_ms, snapshot.first_exposure_ms(spec.key)))
        self._until_ms = min(until_ms, spec.ended_ms or NEVER)
        self._cohort = Cohort.of(spec._replace(ended_ms=self._until_ms), first_ms=self.since_ms)

    def shards(self) -> Iterator[Shard]:
        return self._snapshot.shards(self.since_ms - MAX_SKEW_MS, self._until_ms + CREDIT_MS)

    def query(self, columns: Sequence[str] = ()) -> str:
        """An exposure that names an arm, but has no id or no propensity for it, has a null `propensity`."""
        labels = self._spec.labels
        prefix = " ".join(
            f"when {index} then {text(f'{labels[name]}=')}" for index, name in enumerate(sorted(labels))
        )
        entry = "list_min(list_filter(propensities, lambda entry: starts_with(entry, prefix)))"
        chance = f"try_cast(substring({entry}, length(prefix) + 1) as double)"
        return f"""
            select unit_key, request, decided_ms, arm{"".join(f", {name}" for name in columns)},
                   case when request is not null and chance > 0 and chance <= 1 then chance end as propensity
            from (
                select unit_key, id as request, time_ms as decided_ms, arm, {chance} as chance
                       {"".join(f", {name}" for name in columns)}
                from (select *, case arm {prefix} end as prefix from {self._cohort.exposures}
                      where time_ms >= {self.since_ms}))"""

    def outcomes(self, types: Iterable[str], columns: Sequence[str] = ()) -> str:
        """The events of these types that might be credited."""
        last_ms = self._until_ms + CREDIT_MS
        until = before(last_ms) if last_ms < NEVER else "true"
        return f"""(
            select unit_key, request, type, {VALUE} as value, time_ms{"".join(f", {c}" for c in columns)}
            from events where type <> 'exposure' and {one_of("type", types)} and not repeat
              and {since(self.since_ms - MAX_SKEW_MS)} and {until})"""

    def credited(self, types: Iterable[str], columns: Sequence[str] = ()) -> str:
        """Those events, each with its decision's columns."""
        return f"""(
            select * from (
                select unit_key, request, decided_ms, arm, propensity from decisions
                where propensity is not null
            ) as decided join {self.outcomes(types, columns)} as outcomes using (unit_key, request)
            where time_ms - decided_ms between {-MAX_SKEW_MS} and {CREDIT_MS})"""

    def rewarded(self, event: str) -> str:
        """The decisions that have a propensity, each with a `reward` of 0 or 1 and a `reward_value`."""
        return f"""(
            select *, case when earned is null then 0e0 else 1e0 end as reward,
                   coalesce(earned, 0e0) as reward_value
            from decisions left join (
                select unit_key, request, decided_ms, sum(value) as earned from {self.credited([event])}
                group by unit_key, request, decided_ms
            ) as rewards using (unit_key, request, decided_ms)
            where propensity is not null)"""


def context_columns(names: Sequence[str]) -> dict[str, str]:
    """Expressions by their columns' names. Each gives a record's `name=value`, or the empty text."""
    return {
        f"context_{index}": f"coalesce({text(f'{name}=')} || {filters.dimension(name)}, '')"
        for index, name in enumerate(names)
    }


def with_contexts(source: str, names: Sequence[str], limit: int) -> str:
    """Adds the `context_columns`, and `listed` for the rows of the `limit` largest contexts."""
    if not (columns := context_columns(names)):
        return f"(select *, true as listed from {source})"
    named, keys = ", ".join(f"{each} as {name}" for name, each in columns.items()), ", ".join(columns)
    return f"""(
        select *, largest is not null as listed from (select *, {named} from {source}) as own left join (
            select {keys}, count(*) as largest from (select {named} from decisions)
            group by {keys} order by largest desc, {keys} limit {limit:d}
        ) as contexts using ({keys}))"""
