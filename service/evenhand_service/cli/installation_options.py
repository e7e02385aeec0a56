"""How `import`, `backup` and `restore` find a server and its archive."""

import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from evenhand.errors import InvalidInput
from evenhand_service.cli.admin_client import Admin

if TYPE_CHECKING:
    from evenhand_service.history.installation import Installation
    from evenhand_service.people.audit import ImportNotice
    from evenhand_service.results.lasting_notes import LastingNotes
    from evenhand_service.runtime.settings import Settings
    from evenhand_service.state.archive_location import ServerState


class OverHttp:
    def __init__(self, admin: Admin) -> None:
        self._admin = admin

    def state(self) -> "ServerState":
        return self._server_state("GET", "/v1/archive/location")

    def flush(self) -> "ServerState":
        return self._server_state("POST", "/v1/archive/flush")

    def notes(self) -> "LastingNotes":
        from evenhand_service.results.lasting_notes import LastingNotes

        return LastingNotes.model_validate(self._admin.call("GET", "/v1/archive/notes"))

    def record_import(self, notice: "ImportNotice") -> None:
        self._admin.call("POST", "/v1/archive/imports", json=notice.model_dump())

    def _server_state(self, method: str, path: str) -> "ServerState":
        from evenhand_service.state.archive_location import ServerState

        return ServerState.model_validate(self._admin.call(method, path))


@contextmanager
def opening_installation(
    url: str | None, settings: "Settings", *, create: bool = False, author: str = ""
) -> Iterator["Installation"]:
    """The first of: `url`, a cluster's Redis, the data directory's server, and the default server.

    With `create`, a data directory that no server has used is made.
    """
    from evenhand_service.history.installation import (
        ThroughStore,
        is_embedded,
        is_served,
        running_installation,
        stopped_installation,
    )

    embedded, served = is_embedded(settings), is_served(settings)
    if embedded and url is None and not settings.cluster:
        _require_namespace(settings)
    if url is None and (settings.cluster or (embedded and served)):
        with closing(ThroughStore(settings, author)) as server:
            yield running_installation(settings, server)
    elif url or served or ("data_dir" not in settings.model_fields_set and _listens(settings.port)):
        yield running_installation(settings, OverHttp(Admin(url, settings.data_dir, author)))
    elif embedded or (create and not any(settings.data_dir.glob("versions/cluster-*"))):
        with stopped_installation(settings, author) as installation:
            yield installation
    else:
        raise InvalidInput(
            f"No embedded server has used {settings.data_dir}. Give a running server's --url, "
            "or an embedded server's --data-dir."
        )


@contextmanager
def storage_errors() -> Iterator[None]:
    """Arrow's errors name the file in their text."""
    from evenhand_service.pipeline.archive.parquet import DamagedFile

    try:
        yield
    except DamagedFile as error:
        raise InvalidInput(f"{error}.") from None
    except OSError as error:
        if error.filename or isinstance(error, BrokenPipeError):
            raise
        raise InvalidInput(str(error)) from None


def _require_namespace(settings: "Settings") -> None:
    used = sorted(path.name for path in settings.journal_root.parent.glob("*"))
    if used and settings.namespace not in used:
        raise InvalidInput(
            f"The server of {settings.data_dir} has the namespace {' or '.join(used)}. Give --namespace."
        )


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex(("127.0.0.1", port)) == 0
