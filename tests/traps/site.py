"""A simulated site's two weeks, put through the product's rollup and report with a look every day."""

import copy
import tempfile
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.durations import DAY_MS
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.aggregates.measures import HISTORY_GAP_MS
from evenhand_analysis.report.build import build_report
from evenhand_analysis.report.monitor_state import MonitorState, update_monitor_state
from evenhand_service.pipeline.archive.keys import with_keys
from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.pipeline.rollup import Rollup
from evenhand_service.state import summary_documents
from tests.service.history.archives import fit_on
from tests.service.pipeline.rollup.world import START_MS, applied, running

DAYS = 14
REFIT_DAYS = (7, 10)
ARMS = ("control", "treatment")
METRICS = {
    "errors": {"ratio": ["error", "exposure"], "better": "lower"},
    "clicks": {"count": "click", "better": "higher"},
    "revenue": {"sum": "purchase", "better": "higher"},
}
GUARDRAILS = {"latency_p95": 0.1, "errors": {"margin": 0.5, "halt_only": True}}


@dataclass
class Requests:
    """A row a request."""

    user: np.ndarray
    time: np.ndarray

    def __len__(self):
        return len(self.user)

    def __getitem__(self, chosen):
        return Requests(self.user[chosen], self.time[chosen])


@dataclass
class Site:
    """Users differ in activity, taste and distance. They arrive over the two weeks, and some return."""

    rng: np.random.Generator
    users: int
    weights: tuple = (1, 1)
    experiment: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    unit_type: str = "user"
    coverage: dict = field(default_factory=dict)

    def __post_init__(self):
        rng, users = self.rng, self.users
        self.arm = rng.choice(len(self.weights), users, p=np.divide(self.weights, sum(self.weights)))
        self.treated = self.arm > 0
        self.activity = rng.lognormal(1, 0.8, users)
        self.click_rate = rng.beta(3, 12, users)
        self.distance = rng.lognormal(0, 0.2, users)
        self.arrival = rng.random(users) * DAYS
        self.names = [*ARMS, "c", "d", "e"][: len(self.weights)]
        self.labels = [f"trap:1:{name}" for name in self.names]
        self.ids = pa.array([f"u{number}" for number in range(users)])
        self.tables = []

    def by_arm(self, requests, control, treatment):
        return np.where(self.treated[requests.user], treatment, control)

    def chance(self, requests, probability):
        return self.rng.random(len(requests)) < probability

    def visits(self, returns=1.0):
        """Each user's first request, and `returns` times their usual number of later ones."""
        later = self.rng.poisson(2 * self.activity * returns * (1 - self.arrival / DAYS))
        user = np.concatenate([np.arange(self.users), np.repeat(np.arange(self.users), later)])
        after = self.rng.random(len(user)) * (np.arange(len(user)) >= self.users)
        days = self.arrival[user] + after * (DAYS - self.arrival[user])
        return Requests(user, START_MS + (days * DAY_MS).astype(np.int64))

    def earlier_visits(self, returns=1.0):
        """In the week before the phase."""
        user = np.repeat(np.arange(self.users), self.rng.poisson(self.activity * returns))
        return Requests(user, START_MS - self.rng.integers(120_000, 7 * DAY_MS, len(user)))

    def log(self, kind, requests, delay_ms=0, unit_type=None, arrives_ms=None, **columns):
        count = len(requests)
        given = {
            "type": pa.repeat(kind, count),
            "unit_type": pa.repeat(unit_type or self.unit_type, count),
            "unit": self.ids.take(requests.user),
            "time": pa.array(requests.time + np.asarray(delay_ms, np.int64)),
        } | columns
        arrays = [
            pa.array(given[each.name]).cast(each.type) if each.name in given else pa.nulls(count, each.type)
            for each in SCHEMA
        ]
        arrival = requests.time if arrives_ms is None else arrives_ms
        self.tables.append(pa.table(arrays, SCHEMA).append_column("arrival", pa.array(arrival)))

    def arms(self, requests, arm=None):
        return pa.array([[label] for label in self.labels]).take(
            self.arm[requests.user] if arm is None else arm
        )

    def expose(self, requests, **more):
        self.log("exposure", requests, arms=self.arms(requests), **more)

    def clicked(self, requests, lift=0.0):
        return requests[
            self.chance(requests, self.click_rate[requests.user] * self.by_arm(requests, 1, 1 + lift))
        ]

    def time(self, requests, slowdown=1.0, delay_ms=None, **more):
        typical = 40 * self.distance[requests.user] * self.by_arm(requests, 1, slowdown)
        values = typical * self.rng.lognormal(0, 0.3, len(requests))
        self.log("latency", requests, values if delay_ms is None else values + delay_ms, value=values, **more)

    def fail(self, requests, control, treatment):
        self.log("error", requests[self.chance(requests, self.by_arm(requests, control, treatment))], 50)

    def serve(self, requests, lift=0.0):
        """Everything logged as it should be, with `lift` in the click rate and no other effect."""
        self.expose(requests)
        self.time(requests)
        self.log("click", self.clicked(requests, lift), 3000)
        return requests

    def version(self):
        arms = [
            {"name": name, "weight": weight} for name, weight in zip(self.names, self.weights, strict=True)
        ]
        experiment = {"traffic": 1, "arms": arms, "mde": 0.05, "guardrails": GUARDRAILS} | self.experiment
        layers = {"ranking": {"unit_type": self.unit_type, "experiments": {"trap": experiment}}}
        config = {"layers": layers} | copy.deepcopy(self.config)
        config["metrics"] = METRICS | config.get("metrics", {})
        return applied(None, config, START_MS)

    @cached_property
    def _has_covariates(self):
        """Otherwise a fit would give only zeros, and take longer than all the rest."""
        records = pa.concat_tables(self.tables)
        units = records["unit"].combine_chunks().dictionary_encode().indices.to_numpy()
        times, exposed = records["time"].cast(pa.int64()).to_numpy(), records["arms"].is_valid().to_numpy()
        firsts = np.full(len(units), np.inf)
        np.minimum.at(firsts, units[exposed], times[exposed].astype(float))
        earlier = np.isfinite(firsts[units]) & (times < firsts[units] - HISTORY_GAP_MS)
        return earlier.any() or records["dimensions"].null_count < len(records)

    def summaries(self, days):
        """What the rollup publishes on each of these days. As in a large archive, fits lag behind."""
        version, records = self.version(), with_keys(pa.concat_tables(self.tables))
        phase, read_ms = version.phase("trap"), -1
        with tempfile.TemporaryDirectory() as scratch, closing(Rollup(Path(scratch))) as rollup:
            rollup.configure(running(version))
            for day in days:
                now_ms = START_MS + round(day * DAY_MS)
                new = (pc.field("arrival") > read_ms) & (pc.field("arrival") <= now_ms)
                rollup.fold(records.filter(new).drop_columns("arrival"))
                rollup.refresh(read_ms := now_ms)
                if self._has_covariates and (day in REFIT_DAYS or day == days[-1]):
                    arrived = records.filter(pc.field("arrival") <= now_ms).drop_columns("arrival")
                    rollup.adjust(phase.key, day, *fit_on(arrived, running(version)[0], now_ms))
                published = rollup.documents(whole=True)
                names = summary_documents.counts_name(phase), summary_documents.quantiles_name(phase)
                counts, quantiles = (summary_documents.load(published[name], ()) for name in names)
                yield version, counts + quantiles, now_ms

    def report(self, version, summary, now_ms, monitor_state=None):
        phase, coverage = version.phase("trap"), Completeness(**{"as_of_ms": now_ms} | self.coverage)
        return build_report(
            phase, version.metrics_of(phase), summary, coverage, now_ms=now_ms, monitor_state=monitor_state
        )

    def reports(self, days=(1, 3, 5, *range(7, DAYS + 1))):
        """Until a guardrail halts the phase."""
        monitor_state = MonitorState()
        for look in self.summaries(days):
            yield (report := self.report(*look, monitor_state))
            if report.halts:
                return
            monitor_state = update_monitor_state(monitor_state, report)

    def ships(self):
        return any(report.verdict.decision == "ship" for report in self.reports())

    def last_report(self):
        return next(self.reports([DAYS]))
