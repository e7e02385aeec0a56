"""The archive's impressions with their clicks, counted by query, item, position, day and arms."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from evenhand.durations import DAY_MS
from evenhand.versions.model import Phase
from evenhand_analysis.aggregates.measures import MAX_SKEW_MS
from evenhand_service.history import filters
from evenhand_service.history.cohorts import NEVER
from evenhand_service.history.engine import Engine
from evenhand_service.history.reading import Reading
from evenhand_service.history.sql import one_of, since, text
from evenhand_service.history.summaries import each_shard

MAX_POSITION = 1_000_000


@dataclass(frozen=True)
class Impressions:
    impression: str
    click: str
    """These two are event types."""
    query: str
    position: str
    """These two are properties."""
    unit_type: str
    phases: Sequence[Phase]
    """The A/B tests and interleavings whose arms tell the rankers apart."""
    only_enrolled: bool
    where: Mapping[str, str]
    since_ms: int

    def batches(self, archive: Reading, left_out: Counter[str]) -> Iterator[pa.RecordBatch]:
        """Rows of query, item, position, day, impressions, clicks and `arms`: labels between spaces, or null.

        What cannot be used is added to `left_out`, by reason.
        """
        engine, excluded = archive.engine, archive.version.config.exclude_units
        own = f"unit_type = {text(self.unit_type)} and not ({one_of('unit', excluded)})"
        first_ms = min([self.since_ms, *(phase.started_ms for phase in self.phases)]) - MAX_SKEW_MS
        for _ in each_shard(engine, archive.snapshot.shards(max(first_ms, 0), NEVER)):
            self._store(engine, own)
            for query in self._unusable():
                for batch in engine.batches(query):
                    left_out.update({name: batch[name][0].as_py() for name in batch.schema.names})
            yield from engine.batches(self._counts(own), large=True)

    def _store(self, engine: Engine, own: str) -> None:
        """The tables `sent`, of impression events, and `clicked`."""
        query, recent = filters.text_of(self.query), f"not repeat and {own} and {since(self.since_ms)}"
        engine.store(
            "sent",
            f"""
            select unit_key, request, item, time_ms, wanted,
                   coalesce(nullif(own_query, ''), nullif(request_query, '')) as query,
                   case when place between 0 and {MAX_POSITION} and place = floor(place)
                        then cast(place as bigint) end as place
            from (select unit_key, request, item, time_ms, {query} as own_query,
                         {filters.number_of(self.position)} as place, {filters.matches(self.where)} as wanted
                  from events where type = {text(self.impression)} and {recent})
            left join (select unit_key, coalesce(request, id) as request, min({query}) as request_query
                       from events where type = 'exposure' and {own} and {since(self.since_ms - MAX_SKEW_MS)}
                         and {query} is not null
                       group by unit_key, coalesce(request, id)) as asked using (unit_key, request)""",
        )
        engine.store(
            "clicked",
            f"""select unit_key, request, item, count(*) as events from events
                where type = {text(self.click)} and {recent} group by unit_key, request, item""",
        )

    def _unusable(self) -> tuple[str, str]:
        counted = ", ".join(
            f"count(case when {column} is null then 1 end) as no_{name}"
            for name, column in (
                ("request", "request"),
                ("item", "item"),
                ("query", "query"),
                ("position", "place"),
            )
        )
        return (
            f"select {counted} from sent where wanted",
            """select cast(coalesce(sum(events), 0) as bigint) as unmatched_clicks
               from clicked anti join sent using (unit_key, request, item)""",
        )

    def _counts(self, own: str) -> str:
        """An item counts once for a request, at its highest place, however often it was sent or clicked."""
        return f"""
            select query, item, place as position, day, arms, count(*) as impressions, count(events) as clicks
            from (select unit_key, request, item, min(query) as query, min(place) as place,
                         cast(floor(min(time_ms) / {DAY_MS}) as bigint) as day
                  from sent where wanted and request is not null and item is not null
                    and query is not null and place is not null
                  group by unit_key, request, item) as shown
            left join clicked using (unit_key, request, item)
            {"" if self.only_enrolled else "left"} join ({self._arms(own)}) as served
                using (unit_key, request)
            group by query, item, place, day, arms"""

    def _arms(self, own: str) -> str:
        """Each request's labels: its own exposure's, and those of the A/B tests that its unit was in."""
        labels = {phase.label(arm.name): phase for phase in self.phases for arm in phase.definition.arms}
        lasting = {label: phase.ended_ms or NEVER for label, phase in labels.items() if not phase.rankers}
        ends = " ".join(f"when label = {text(label)} then {end_ms}" for label, end_ms in lasting.items())
        exposures = f"""(
            select * from (select unit_key, coalesce(request, id) as request, time_ms, unnest(arms) as label
                           from events where type = 'exposure' and {own})
            where {one_of("label", labels)})"""
        return f"""
            select unit_key, request, array_to_string(list_sort(array_agg(distinct label)), ' ') as arms
            from (select unit_key, request, label from {exposures}
                  union all
                  select unit_key, request, label
                  from (select unit_key, request, min(time_ms) as time_ms from sent
                        group by unit_key, request) as requests
                  join (select unit_key, label, min(time_ms) as exposed_ms from {exposures}
                        where {one_of("label", lasting)} group by unit_key, label) as members using (unit_key)
                  where time_ms >= exposed_ms and time_ms < case {ends} when true then 0 end)
            group by unit_key, request"""
