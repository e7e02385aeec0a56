"""Sizing from the archive: what an experiment on all traffic would have gathered in some recent spans."""

import tempfile
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.config.metrics import Metric
from evenhand.config.model import Config
from evenhand.errors import InvalidInput
from evenhand.protocol.records import EXPOSURE
from evenhand_analysis.aggregates.summary import ArmSummary, Summary
from evenhand_analysis.formatting import DAY_MS
from evenhand_analysis.sizing.duration import Horizon
from evenhand_service.history.scan import Scan
from evenhand_service.pipeline.rollup import Rollup
from evenhand_service.pipeline.rollup.layout import PhaseSpec
from evenhand_service.state import summary_documents

LONGEST_MS = 28 * DAY_MS
_STRAY_SHARE = 0.002
_ARM = "everyone"


def horizons(scan: Scan, metric: Metric, unit_type: str) -> list[Horizon]:
    """Spans that end at the archive's latest event, shortest first. Raises `InvalidInput`."""
    end_ms = scan.latest_ms() + 1
    spans_ms = [end_ms - _start_ms(scan, unit_type, end_ms)]
    # Spans under a day would show the time of day, not how people return.
    while len(spans_ms) < 2 or spans_ms[0] > 1.9 * DAY_MS:
        spans_ms.insert(0, spans_ms[0] // 2)
    config = Config(metrics={"sized": metric})
    phases = [
        PhaseSpec(
            f"span-{index}:1",
            unit_type,
            {_ARM: f"span-{index}:1:{_ARM}"},
            {"sized": metric},
            end_ms - span_ms,
        )
        for index, span_ms in enumerate(spans_ms)
    ]
    summaries = [Summary() for _ in spans_ms]
    wanted = (pc.field("unit_type") == unit_type) & pc.field("type").isin([EXPOSURE, *metric.events])
    for tables in scan.partitions(end_ms - spans_ms[-1]):
        with (
            tempfile.TemporaryDirectory(prefix="evenhand-") as scratch,
            closing(Rollup(Path(scratch))) as rollup,
        ):
            rollup.lay_out(phases, config)
            for table in tables:
                rollup.fold(_enrolled(table.filter(wanted), phases[::-1]))
            rollup.refresh(end_ms)
            published = rollup.documents(whole=True)
        for index, phase in enumerate(phases):
            for name in (summary_documents.counts_name(phase), summary_documents.quantiles_name(phase)):
                summaries[index] += summary_documents.load(published[name], [metric.key]) or Summary()

    everyone = [summary.exposed.arms.get(_ARM, ArmSummary()) for summary in summaries]
    shorter = []
    for span_ms, arm in zip(spans_ms[:-1], everyone, strict=False):
        with suppress(InvalidInput):
            shorter.append(Horizon.of(span_ms / DAY_MS, arm, metric))
    return [*shorter, Horizon.of(spans_ms[-1] / DAY_MS, everyone[-1], metric)]


def _start_ms(scan: Scan, unit_type: str, end_ms: int) -> int:
    """When traffic began, at most LONGEST_MS ago. A few backdated exposures do not make it seem older."""
    start_ms = end_ms - LONGEST_MS
    by_second = np.zeros(LONGEST_MS // 1000, np.int64)
    for tables in scan.partitions(start_ms):
        for table in tables:
            wanted = (pc.field("unit_type") == unit_type) & (pc.field("type") == EXPOSURE)
            exposures = table.select(["unit_type", "type", "time"]).filter(wanted)
            times = exposures["time"].cast(pa.int64()).to_numpy()
            np.add.at(by_second, (times[(times >= start_ms) & (times < end_ms)] - start_ms) // 1000, 1)
    running = by_second.cumsum()
    if not running[-1]:
        raise InvalidInput(f"The archive has no recent exposures of the unit type {unit_type}.")
    return start_ms + 1000 * int(np.searchsorted(running, _STRAY_SHARE * running[-1], side="right"))


def _enrolled(records: pa.Table, phases: list[PhaseSpec]) -> pa.Table:
    """Replace each exposure's arms by the phases that had started. The earliest comes first."""
    times = records["time"].cast(pa.int64()).to_numpy()
    started = np.searchsorted([phase.started_ms for phase in phases], times, side="right")
    started *= pc.equal(records["type"], EXPOSURE).to_numpy()
    labels = [phase.labels[_ARM] for phase in phases]
    arms = pa.array([labels[:count] for count in range(len(labels) + 1)]).take(started)
    return records.set_column(records.schema.get_field_index("arms"), "arms", arms)
