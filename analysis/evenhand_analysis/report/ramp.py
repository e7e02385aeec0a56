"""Where a ramp stands: its step, when the next is due, and what that waits for."""

from collections.abc import Iterator
from typing import Literal

from evenhand.bucketing import bucket_count
from evenhand.formatting import exact_percent
from evenhand.versions.model import Phase
from evenhand_analysis import formatting
from evenhand_analysis.report.health_checks import MAX_AGE_MS, MAX_LAG_SHARE
from evenhand_analysis.report.model import MetricResult, RampPause, RampProgress, Report
from evenhand_analysis.report.monitor_state import StepStart
from evenhand_analysis.stats.estimates import MIN_UNITS


def ramp_progress(
    phase: Phase, report: Report, start: StepStart | None, *, data_until_ms: int, now_ms: int
) -> RampProgress | None:
    """`data_until_ms` is the time of the oldest data that decides, so lag cannot make a step fall due."""
    experiment, state = phase.definition, phase.ramp
    if not (state and (ramp := experiment.ramp)):
        return None
    shares = [state.first_traffic, *ramp.steps_above(state.first_traffic)]
    next_traffic = next(iter(ramp.steps_above(experiment.traffic)), None)
    # Guardrails leave the warm-up out, so the first step's time starts after it.
    since_ms = max(state.since_ms, phase.started_ms + experiment.warmup_ms)
    due_ms, obstacles = since_ms + ramp.every_ms, list[str]()
    status: Literal["waiting", "ready", "paused", "finished", "ended"]
    if phase.status != "running":
        status = "finished" if phase.ship else "ended"
    elif next_traffic is None and not ramp.then:
        status = "finished"
    else:
        obstacles = list(_obstacles(report, ships=next_traffic is None))
        if (
            not obstacles
            and state.since_ms > phase.started_ms
            and not _has_seen(report, start, state.since_ms)
        ):
            obstacles.append(f"{MIN_UNITS} exposures in each arm during this step")
        recent_ms = now_ms - max(MAX_AGE_MS, MAX_LAG_SHARE * (now_ms - since_ms))
        if report.complete and now_ms >= due_ms and data_until_ms < max(due_ms, recent_ms):
            obstacles.append(f"newer data than that of {formatting.clock(formatting.instant(data_until_ms))}")
        status = "paused" if state.pause else "waiting" if obstacles or now_ms < due_ms else "ready"
    going = status not in ("finished", "ended")
    pause = state.pause if going else None
    return _summarised(
        RampProgress(
            status=status,
            shares=shares,
            step=sum(bucket_count(share) <= bucket_count(experiment.traffic) for share in shares),
            traffic=experiment.traffic,
            since=formatting.instant(state.since_ms),
            next_traffic=next_traffic if going else None,
            then=ramp.then,
            due=formatting.instant(due_ms) if going else None,
            waiting_for=obstacles,
            pause=pause
            and RampPause(author=pause.author, reason=pause.reason, time=formatting.instant(pause.time_ms)),
            shipped=phase.ship.arm if phase.ship else None,
        )
    )


def refused(progress: RampProgress, why: str) -> RampProgress:
    """For a step that is ready, but that the config would not accept."""
    waiting_for = [f"the config to allow it ({why.rstrip('.')})"]
    return _summarised(progress.model_copy(update={"status": "waiting", "waiting_for": waiting_for}))


def _obstacles(report: Report, *, ships: bool) -> Iterator[str]:
    """Each completes "It waits for". A guardrail need not have passed: a small share could never show it."""
    if not report.complete:
        yield "the data to be whole and fresh"
        return
    found = [
        f"the check of {check.title.lower()} to {'pass' if check.status == 'fail' else 'settle'}"
        for check in report.health.values()
        if check.status == "fail" or check.delays
    ]
    if min(arm.units for arm in report.arms.values()) < MIN_UNITS:
        found.append(f"{MIN_UNITS} units in each arm")
    else:
        for name, result in report.metrics.items():
            if name in report.pending and result.role != "exploratory":
                found.append(f"{name} to be computed")
            else:
                found += _guardrail_obstacles(name, result)
    yield from found
    if report.verdict.decision == "hold" and not found:
        yield "the verdict to be other than hold"
    elif ships and report.verdict.decision != "ship":
        yield "a verdict of ship"


def _has_seen(report: Report, start: StepStart | None, since_ms: int) -> bool:
    """If callers stop sending events, the pipeline is up to date, yet all the data is of earlier steps."""
    if not start or start.since != formatting.instant(since_ms):
        return False
    return all(arm.exposures - start.exposures.get(name, 0) >= MIN_UNITS for name, arm in report.arms.items())


def _guardrail_obstacles(name: str, result: MetricResult) -> Iterator[str]:
    for arm, comparison in result.comparisons.items():
        if (guardrail := comparison.guardrail) is None:
            continue
        if guardrail.status in ("fail", "halt"):
            yield f"{name} in {arm} to come back within its margin"
        elif guardrail.suspect:
            yield f"more data on {name} in {arm}, which may be beyond its margin"
    # No errors at all are good news, whereas no clicks or no latencies mean that nothing is measured.
    values = result.values.values()
    unmeasured = None in values or (result.better == "higher" and not any(values))
    statuses = {each.guardrail.status for each in result.comparisons.values() if each.guardrail}
    if unmeasured and "pending" in statuses:
        yield f"events for {name}"


def _summarised(progress: RampProgress) -> RampProgress:
    return progress.model_copy(update={"summary": " ".join(_sentences(progress))})


def _sentences(progress: RampProgress) -> Iterator[str]:
    place = (
        f"tep {progress.step} of {len(progress.shares)}, at {exact_percent(progress.traffic)} of the layer."
    )
    if progress.shipped:
        yield f"Shipped {progress.shipped} after s{place}"
    elif progress.status == "ended":
        yield f"Ended in s{place}"
    elif progress.due is None:
        yield f"S{place} The ramp is over, and leaves shipping to a person."
    else:
        yield f"S{place}"
        if pause := progress.pause:
            reason = f": {pause.reason.rstrip('.')}" if pause.reason else ""
            yield f"Paused by {pause.author} at {formatting.clock(pause.time)}{reason}."
        action = (
            "The ship"
            if progress.next_traffic is None
            else f"The step to {exact_percent(progress.next_traffic)}"
        )
        yield f"{action} is due at {formatting.clock(progress.due)}."
        if waiting_for := ["someone to resume it"] * bool(pause) + progress.waiting_for:
            yield f"It waits for {'; and for '.join(waiting_for)}."
        elif progress.status == "ready":
            yield "It is being taken now."
