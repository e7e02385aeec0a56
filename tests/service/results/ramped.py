"""A ramp on simulated traffic. The product's own report and edits take every decision."""

from dataclasses import dataclass, field

import numpy as np

from evenhand.config.metrics import Metric
from evenhand.config.model import Config
from evenhand.durations import DAY_MS
from evenhand.versions import edits
from evenhand.versions.model import Version
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.aggregates.summary import ArmSummary, Population, Summary
from evenhand_analysis.report.build import build_report
from evenhand_analysis.report.monitor_state import MonitorState, update_monitor_state
from evenhand_analysis.report.sources import ONE_SUMMARY
from evenhand_service.results.ramping import after_step, with_refusal
from tests.analysis.builders import METRICS, START_MS, arm, measured

ERROR_RATE = Metric(ratio=("error", "exposure"), better="lower")
MARGINS = {"ctr": 0.05, "error_rate": 0.25}
SHARES = [0.02, 0.1, 0.5, 1]


def config(others=None, **fields):
    experiment = {
        "traffic": SHARES[0],
        "arms": [{"name": "control"}, {"name": "new", "params": {"index": "v2"}}],
        "goal": "no_harm",
        "guardrails": MARGINS,
        "metrics": [],
        "min_duration": "0s",
        "ramp": {"to": SHARES[1:], "every": "1d", "then": "ship"},
    }
    layer = {"defaults": {"index": "v1"}, "experiments": {"index": experiment | fields} | (others or {})}
    return Config.model_validate({"metrics": {"error_rate": ERROR_RATE}, "layers": {"search": layer}})


def users(rng, count, errors=1.0, clicks=1.0):
    """They differ in how much they search, in how often they click and in how often they meet an error."""
    exposures = 1 + rng.poisson(rng.lognormal(1, 0.8, count))
    clicked = rng.binomial(exposures, clicks * rng.beta(2, 18, count))
    failed = rng.binomial(exposures, np.minimum(errors * rng.beta(1, 99, count), 1))
    parts = measured(METRICS["ctr"], clicked, exposures), measured(ERROR_RATE, failed, exposures)
    return arm(count, *parts, exposures=int(exposures.sum())) if count else ArmSummary()


@dataclass
class Run:
    version: Version
    arms: dict = field(default_factory=lambda: {"control": ArmSummary(), "new": ArmSummary()})
    state: MonitorState = field(default_factory=MonitorState)

    @classmethod
    def of(cls, **fields):
        return cls(edits.apply(None, config(**fields), author="ada", now_ms=START_MS))

    @property
    def phase(self):
        return self.version.phase("index")

    def add(self, rng, count, **harm):
        new = rng.binomial(count, 0.5)
        self.arms["control"] += users(rng, count - new)
        self.arms["new"] += users(rng, new, **harm)
        return self

    def report(self, days, sources=ONE_SUMMARY, **completeness):
        now_ms = START_MS + round(days * DAY_MS)
        report = build_report(
            self.phase,
            self.version.metrics_of(self.phase),
            Summary(Population(self.arms)),
            Completeness(**{"as_of_ms": now_ms} | completeness),
            now_ms=now_ms,
            monitor_state=self.state,
            sources=sources,
        )
        return with_refusal(self.version, report)

    def look(self, days):
        """What the monitor does."""
        report, now_ms = self.report(days), START_MS + round(days * DAY_MS)
        self.state = update_monitor_state(self.state, report)
        if report.halts:
            self.version = edits.halt(self.version, "index", author="guardrail", reason="", now_ms=now_ms)
        else:
            self.version = after_step(self.version, report, now_ms)
        return self

    def unattended(self, rng, units_per_day, days, looks_a_day=4, **harm):
        for look in range(1, round(days * looks_a_day) + 1):
            self.add(rng, rng.poisson(units_per_day * self.phase.share / looks_a_day), **harm)
            if self.look(look / looks_a_day).phase.status != "running":
                break
        return self
