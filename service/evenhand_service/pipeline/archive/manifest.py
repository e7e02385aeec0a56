"""The manifest: the list of the archive's compacted files, and how much of each log they hold."""

from pydantic import BaseModel

from evenhand_service.pipeline.archive.parquet import Cursor
from evenhand_service.state.loss_log import Missing

FORMAT = 5


class DatedFile(BaseModel, frozen=True):
    """Some of one partition's events of one UTC date, without repeats, sorted by type, unit key and time."""

    name: str
    """Its path within the namespace."""
    partition: int
    first_ms: int
    last_ms: int
    records: int
    size_bytes: int
    checksum: str
    position: int
    """None of its records came after this position of the partition's log."""
    has_ids: bool = True
    damaged: bool = False
    """It is missing or fails its checksum. Readers skip it, and its records count as lost."""

    @property
    def directory(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def has_events(self) -> bool:
        """Otherwise it has repeats."""
        return self.name.startswith("events/")

    def overlaps(self, since_ms: int, until_ms: int) -> bool:
        """Both ends are included."""
        return self.last_ms >= since_ms and self.first_ms <= until_ms


class Gap(Missing, frozen=True):
    """The positions `[start, end)`, which a consumer has declared lost."""

    start: int
    end: int

    @property
    def missing(self) -> Missing:
        return Missing(kind=self.kind, records=self.records, since_ms=self.since_ms, until_ms=self.until_ms)


class Compacted(BaseModel, frozen=True):
    """Where one partition stood after the last inbox file that was compacted."""

    position: int = 0
    cursor: Cursor = Cursor()
    high_water_marks: dict[str, int] = {}
    gaps: tuple[Gap, ...] = ()


class Import(BaseModel, frozen=True):
    id: str
    first_ms: int
    last_ms: int
    records: int
    """Those that were new."""


class Erasure(BaseModel, frozen=True):
    """A tombstone: no record of these units that is dated up to `until_ms` may enter again."""

    id: str
    until_ms: int
    records: int
    """How many were removed. The units' keys are in a file of their own."""


class Manifest(BaseModel, frozen=True):
    """The default is that of an archive in which nothing has been compacted."""

    format: int = FORMAT
    files: tuple[DatedFile, ...] = ()
    repeats: tuple[DatedFile, ...] = ()
    """Files of schema REPEATS. Queries do not need them, but a copy of the archive does."""
    partitions: dict[int, Compacted] = {}
    first_exposures_ms: dict[str, int] = {}
    """By phase, the earliest time of a record that names it, in `arms` or `linked_arms`."""
    trimmed_before_ms: int = 0
    """Retention has deleted the events before this midnight."""
    imports: tuple[Import, ...] = ()
    erasures: tuple[Erasure, ...] = ()
    """Both are only ever appended to."""
    unfinished_erasures: tuple[Erasure, ...] = ()

    def compacted(self, partition: int) -> Compacted:
        return self.partitions.get(partition, Compacted())
