"""Commits a ramp's step as a config version. `evenhand_analysis.report.ramp` decides on it."""

import logging

from evenhand.errors import InvalidInput
from evenhand.versions import ramp_and_ship
from evenhand.versions.model import Version
from evenhand_analysis.report.model import Report
from evenhand_analysis.report.ramp import refused
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync

log = logging.getLogger(__name__)

AUTHOR = "ramp"


def after_step(version: Version, report: Report, time_ms: int) -> Version:
    """The version after the step that the report finds ready, or else `version` itself."""
    if not report.ramp or report.ramp.status != "ready":
        return version
    if (traffic := report.ramp.next_traffic) is not None:
        return ramp_and_ship.ramp(version, report.experiment, traffic, author=AUTHOR, now_ms=time_ms)
    assert report.verdict.arm is not None
    return ramp_and_ship.ship(version, report.experiment, report.verdict.arm, author=AUTHOR, now_ms=time_ms)


def with_refusal(version: Version, report: Report) -> Report:
    """A step can be refused as any edit can, as when a ship would alter another running experiment."""
    try:
        after_step(version, report, version.time_ms)
    except InvalidInput as error:
        assert report.ramp is not None
        return report.model_copy(update={"ramp": refused(report.ramp, " ".join(str(error).split()))})
    return report


def commit_step(config_sync: ConfigSync, judged: Version, report: Report) -> None:
    """Only on top of the version that was judged, so a step is taken once, and never after a pause."""
    if not report.ramp or report.ramp.status != "ready":
        return

    def edit(current: Version | None) -> Version:
        assert current is not None
        return after_step(judged, report, now_ms()) if current is judged else current

    version = config_sync.commit(edit)
    if (version.author, version.version) == (AUTHOR, judged.version + 1):
        log.info("Version %d, by a ramp: %s", version.version, version.note)
