"""Which of the archive's events a rollup holds, and when it should be rebuilt to hold others."""

from collections.abc import Iterable
from typing import NamedTuple

from evenhand.durations import DAY_MS
from evenhand.protocol.messages import MAX_AGE_MS
from evenhand_analysis.aggregates.measures import RECENT_MS, REPEAT_MS, PhaseSpec
from evenhand_service.pipeline.archive.horizon import horizon_ms
from evenhand_service.pipeline.archive.manifest import DatedFile, Manifest
from evenhand_service.state.loss_log import Missing


def live_horizon_ms(running: Iterable[PhaseSpec], manifest: Manifest, now_ms: int) -> int:
    """The midnight from which the running phases, a late event or a phase launched now need events."""
    own = (horizon_ms(phase.started_ms, manifest.first_exposures_ms.get(phase.key)) for phase in running)
    earliest_ms = min([now_ms - MAX_AGE_MS - max(RECENT_MS, REPEAT_MS), *own])
    return earliest_ms - earliest_ms % DAY_MS


def files_since(manifest: Manifest, partition: int, since_ms: int) -> list[DatedFile]:
    return [file for file in manifest.files if file.partition == partition and file.last_ms >= since_ms]


class Coverage(NamedTuple):
    """Beside the log up to its position, what a rollup has taken from the archive."""

    horizon_ms: int = 0
    """It holds every event from then on."""
    imports: int = 0
    erasures: int = 0
    """How many of the manifest's it has applied."""
    gaps: tuple[Missing, ...] = ()
    """Those that the manifest had."""
    unread: tuple[DatedFile, ...] = ()
    """Files that were damaged."""

    def advanced(self, manifest: Manifest, partition: int, since_ms: int) -> "Coverage":
        """With the imports and the earlier horizon that would bring no event."""
        imports, files = self.imports, files_since(manifest, partition, since_ms)
        since_ms = since_ms if all(file.last_ms >= self.horizon_ms for file in files) else self.horizon_ms
        since_ms = min(since_ms, self.horizon_ms)
        if not any(each.records and each.last_ms >= since_ms for each in manifest.imports[imports:]):
            imports = max(imports, len(manifest.imports))
        return self._replace(horizon_ms=since_ms, imports=imports)

    def lacks_events(self, manifest: Manifest, partition: int, since_ms: int) -> bool:
        """Whether the archive has gained events other than through the log: imported, or put back."""
        return (
            since_ms < self.horizon_ms
            or len(manifest.imports) > self.imports
            or not set(self.gaps) <= set(manifest.compacted(partition).gaps)
        )

    def may_be_repaired(self, manifest: Manifest) -> bool:
        """Whether a file that could not be read is not, or no longer, marked as damaged."""
        damaged = {file.name for file in manifest.files if file.damaged} if self.unread else set()
        return any(file.name not in damaged for file in self.unread)

    def losses(self) -> list[Missing]:
        return [
            Missing(
                kind="lost", records=file.records, since_ms=file.first_ms, until_ms=file.last_ms + RECENT_MS
            )
            for file in self.unread
        ]
