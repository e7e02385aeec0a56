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
from evenhand_service.history.catch_up import AS_IS, POLL_S, wait_until_archived
from evenhand_service.history.location import holds_token, without_credentials
from evenhand_service.people.audit import AuditLog, ImportNotice
from evenhand_service.people.principal import SHARED_ADMIN
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.results.lasting_notes import LastingNotes, read_lasting_notes
from evenhand_service.runtime.disk import Claim, claimable
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.archive_location import (
    Location,
    ServerState,
    read_location,
    read_server_state,
    request_flush,
)
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.stores import open_store

Show = Callable[[str, float | None], None]
"""Shows what is being done, and the share of it that is done, if known."""

_SERVE_LOCK = "serve.lock"
_STARTING_S = 20
_TOKEN_S = 2
"""The archive gets a new token a moment before the store does."""


class ArchiveElsewhere(InvalidInput):
    """The server's archive cannot be used from here."""


class Server(Protocol):
    """What the routes under /v1/archive/ do."""

    def state(self) -> ServerState: ...

    def flush(self) -> ServerState:
        """Returns how things stood just before the request."""

    def notes(self) -> LastingNotes: ...

    def record_import(self, notice: ImportNotice) -> None: ...


class ThroughStore:
    """A server that is reached through its SQLite file or its Redis."""

    def __init__(self, settings: Settings, author: str = "") -> None:
        self._settings, self._store, self._author = settings, open_store(settings), author
        self.config_sync = ConfigSync(settings, self._store)

    def state(self) -> ServerState:
        settings = self._settings
        return read_server_state(
            self._store, settings.namespace, settings.cluster, self.config_sync.partitions()
        )

    def flush(self) -> ServerState:
        state = self.state()
        request_flush(self._store)
        return state

    def notes(self) -> LastingNotes:
        return read_lasting_notes(self._settings, self._store)

    def record_import(self, notice: ImportNotice) -> None:
        """Whoever can write to the store is an admin, and has only their own word for their name."""
        author = SHARED_ADMIN.author(self._author)
        AuditLog(self._settings, self._store).record_now(author, "import", "import", notice.detail)

    def close(self) -> None:
        self._store.close()


@dataclass(frozen=True)
class Installation:
    settings: Settings
    archive: Archive
    server: Server
    running: bool
    """If not, this process holds the journal's lock, and so may write to the archive."""
    cluster: bool
    partitions: int

    def state(self) -> ServerState:
        """Also checks that the archive is still the server's."""
        return _checked_server_state(self.server, self.archive, self.settings)

    def catch_up(self, wait_s: float, show: Show) -> None:
        """Wait until the archive holds every event that was acknowledged so far, and the latest config."""
        if not wait_s:
            return
        if not self.running:
            # Journal sources are deleted once archived, so a server that stopped cleanly leaves none.
            if any(claimable(self.settings.journal_root)):
                raise InvalidInput(
                    f"The server of {self.settings.data_dir} did not stop cleanly, so its journal may hold "
                    f"events that the archive lacks. Start it, and run this again. {AS_IS}"
                )
            return
        if self.state().configured:
            show("Waiting for the latest events to be archived", None)
            wait_until_archived(self.archive, self.state, self.server.flush, wait_s)

    def version(self) -> Version | None:
        return self.archive.latest_version()


def running_installation(settings: Settings, server: Server) -> Installation:
    """The archive is where the server says, unless the settings name it or their data directory has it."""
    deadline = time.monotonic() + _STARTING_S
    while (state := server.state()).location is None:
        if time.monotonic() > deadline:
            raise InvalidInput(
                f"After {_STARTING_S} s the server has not said where its archive is. The consumer of "
                "partition 0 does that: see `evenhand status` for whether it is running."
            )
        time.sleep(POLL_S)
    if "namespace" in settings.model_fields_set and settings.namespace != state.namespace:
        raise InvalidInput(f"The server's namespace is {state.namespace}, not {settings.namespace}.")
    settings = settings.model_copy(update={"namespace": state.namespace})
    if settings.archive is None:
        # The data directory may be a container's, whose path differs here.
        said = state.location.archive
        mounted = "data_dir" in settings.model_fields_set and "://" not in said and not Path(said).exists()
        if not (mounted and Archive(settings).partitions()):
            settings = settings.model_copy(update={"archive": said})
    archive = Archive(settings)
    _checked_server_state(server, archive, settings)
    return Installation(settings, archive, server, True, state.cluster, len(state.partitions))


@contextmanager
def stopped_installation(settings: Settings, author: str = "") -> Iterator[Installation]:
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
        with closing(ThroughStore(settings, author)) as server:
            archive.pin(partitions := server.config_sync.partitions())
            # A server that stopped at once may not have archived its last config.
            if (current := server.config_sync.refresh()) and current != archive.latest_version():
                archive.write_versions(server.config_sync.history())
            yield Installation(settings, archive, server, False, False, partitions)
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


def _checked_server_state(server: Server, archive: Archive, settings: Settings) -> ServerState:
    deadline = time.monotonic() + _TOKEN_S
    while (location := (state := server.state()).location) is not None:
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
    return state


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
