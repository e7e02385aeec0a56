"""A command's access to an archive, and to the server that keeps it, whether that is running or stopped."""

import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from evenhand.errors import InvalidInput
from evenhand.versions.model import Version
from evenhand_service.history.location import holds_token, without_credentials
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.results.lasting_notes import LastingNotes, read_lasting_notes
from evenhand_service.runtime.disk import Claim, claimable
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.archive_location import (
    Location,
    Standing,
    read_location,
    read_standing,
    request_flush,
)
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.stores import open_store

Show = Callable[[str, float | None], None]
"""Shows what is being done, and the share of it that is done, if known."""

POLL_S = 0.1
_SERVE_LOCK = "serve.lock"
_STARTING_S = 20
_TOKEN_S = 2
"""The archive gets a new token a moment before the store does."""
_CONFIG_MS = 300
"""How long a consumer takes to learn of a new config."""
_BACKLOG_MS = 2500
"""How long a cluster's node takes to ship the events that it has acknowledged, or to report a backlog."""
_AS_IS = "Or give --wait 0 to take the archive as it is."


class ArchiveElsewhere(InvalidInput):
    """The server's archive cannot be used from here."""


class Server(Protocol):
    """What the routes under /v1/archive/ do."""

    def standing(self) -> Standing: ...

    def flush(self) -> Standing:
        """Returns how things stood just before the request."""

    def notes(self) -> LastingNotes: ...


class ThroughStore:
    """A server that is reached through its SQLite file or its Redis."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._store = settings, open_store(settings)
        self.config_sync = ConfigSync(settings, self._store)

    def standing(self) -> Standing:
        settings = self._settings
        return read_standing(self._store, settings.namespace, settings.cluster, self.config_sync.partitions())

    def flush(self) -> Standing:
        standing = self.standing()
        request_flush(self._store)
        return standing

    def notes(self) -> LastingNotes:
        return read_lasting_notes(self._settings, self._store)

    def close(self) -> None:
        self._store.close()


@dataclass(frozen=True)
class Site:
    settings: Settings
    archive: Archive
    server: Server
    running: bool
    """If not, this process holds the journal's lock, and so may write to the archive."""
    cluster: bool
    partitions: int

    def standing(self) -> Standing:
        """Also checks that the archive is still the server's."""
        return _checked_standing(self.server, self.archive, self.settings)

    def catch_up(self, wait_s: float, show: Show) -> None:
        """Wait until the archive holds every event that was acknowledged so far, and the latest config."""
        if not wait_s:
            return
        if not self.running:
            # Journal sources are deleted once archived, so a server that stopped cleanly leaves none.
            if any(claimable(self.settings.journal_root)):
                raise InvalidInput(
                    f"The server of {self.settings.data_dir} did not stop cleanly, so its journal may hold "
                    f"events that the archive lacks. Start it, and run this again. {_AS_IS}"
                )
            return
        deadline = time.monotonic() + wait_s
        for awaited in self._pending():
            if time.monotonic() > deadline:
                raise InvalidInput(f"After {wait_s:g} s {awaited}. See `evenhand status`. {_AS_IS}")
            show("Waiting for the latest events to be archived", None)
            time.sleep(POLL_S)

    def version(self) -> Version | None:
        return self.archive.latest_version()

    def _pending(self) -> Iterator[str]:
        """Yields what is still awaited, until nothing is."""
        if not (first := self.standing()).configured:
            return
        target_ms = first.now_ms + (_BACKLOG_MS if self.cluster else _CONFIG_MS)
        while (self.standing().as_of_ms or 0) < target_ms:
            yield "the consumers have not read every acknowledged event"
        while None in (found := self.server.flush().partitions):
            yield "a partition has no consumer"
        for number, partition in enumerate(filter(None, found)):
            while self.archive.position(number) < partition.position:
                self.standing()
                yield f"the archive lacks the latest events of partition {number}"
        newest = max(partition.version for partition in found if partition)
        while (version := self.version()) is None or version.version < newest:
            yield f"the archive lacks version {newest} of the config"


def running_site(settings: Settings, server: Server) -> Site:
    """The archive is where the server says, unless the settings name it or their data directory has it."""
    deadline = time.monotonic() + _STARTING_S
    while (standing := server.standing()).location is None:
        if time.monotonic() > deadline:
            raise InvalidInput(
                f"After {_STARTING_S} s the server has not said where its archive is. The consumer of "
                "partition 0 does that: see `evenhand status` for whether it is running."
            )
        time.sleep(POLL_S)
    if "namespace" in settings.model_fields_set and settings.namespace != standing.namespace:
        raise InvalidInput(f"The server's namespace is {standing.namespace}, not {settings.namespace}.")
    settings = settings.model_copy(update={"namespace": standing.namespace})
    if settings.archive is None:
        # The data directory may be a container's, whose path differs here.
        said = standing.location.archive
        mounted = "data_dir" in settings.model_fields_set and "://" not in said and not Path(said).exists()
        if not (mounted and Archive(settings).partitions()):
            settings = settings.model_copy(update={"archive": said})
    archive = Archive(settings)
    _checked_standing(server, archive, settings)
    return Site(settings, archive, server, True, standing.cluster, len(standing.partitions))


@contextmanager
def stopped_site(settings: Settings) -> Iterator[Site]:
    """An embedded server's, which need never have run. One that starts meanwhile waits for its journal."""
    if is_embedded(settings) and settings.archive is None and Archive(settings).partitions() is None:
        with closing(open_store(settings)) as store:
            if (last := read_location(store)) is not None:
                raise InvalidInput(f"The server last kept its archive in {last.archive}. Give --archive.")
    archive = Archive(settings)
    if not is_embedded(settings) and archive.partitions() is not None:
        raise InvalidInput(
            f"No embedded server has used {settings.data_dir}, so the archive {archive.storage.root} may be "
            "a running server's. Give that server's --url, or its --data-dir."
        )
    settings.journal_root.mkdir(parents=True, exist_ok=True)
    if (claim := Claim.attempt(settings.journal_root)) is None:
        raise InvalidInput(f"Another command is using {settings.data_dir}. Run this again when it is done.")
    try:
        with closing(ThroughStore(settings)) as server:
            archive.pin(partitions := server.config_sync.partitions())
            # A server that stopped at once may not have archived its last config.
            if (current := server.config_sync.refresh()) and current != archive.latest_version():
                archive.write_versions(server.config_sync.history())
            yield Site(settings, archive, server, False, False, partitions)
    finally:
        claim.release()


def is_embedded(settings: Settings) -> bool:
    """Whether an embedded server, or a command in its place, has used the data directory."""
    return (settings.data_dir / "store.sqlite").exists()


def is_served(settings: Settings) -> bool:
    """Whether `evenhand serve` is running on the data directory."""
    try:
        with (settings.data_dir / _SERVE_LOCK).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


@contextmanager
def unserved(settings: Settings) -> Iterator[None]:
    """Keeps `evenhand serve` from starting on the data directory."""
    settings.data_dir.mkdir(parents=True, exist_ok=True)
    with (settings.data_dir / _SERVE_LOCK).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidInput(
                f"The data directory {settings.data_dir} is in use. Give a new --data-dir, or --repair to "
                "put back only its damaged files."
            ) from None
        yield


def _checked_standing(server: Server, archive: Archive, settings: Settings) -> Standing:
    deadline = time.monotonic() + _TOKEN_S
    while (location := (standing := server.standing()).location) is not None:
        try:
            if holds_token(archive, location):
                break
        except OSError as error:
            raise ArchiveElsewhere(
                _elsewhere(settings, location, f"cannot be read from here: {error}")
            ) from None
        if time.monotonic() > deadline:
            problem = "is not the server's" if archive.storage.list() else "does not exist here"
            raise ArchiveElsewhere(_elsewhere(settings, location, problem))
        time.sleep(POLL_S)
    return standing


def _elsewhere(settings: Settings, location: Location, problem: str) -> str:
    start = f"The archive {without_credentials(settings.archive_location)} {problem.rstrip('.')}."
    if location.archive.startswith("s3://"):
        return (
            f"{start} The server's is {location.archive}. Run this command on {location.host}, set the "
            "AWS_* variables of a key that may use it, or give --archive the address that it has here."
        )
    return (
        f"{start} The server's is {location.archive} on {location.host}. Run this command there, in the "
        "consumer's container if it has one, or give --archive the path at which it is mounted here."
    )
