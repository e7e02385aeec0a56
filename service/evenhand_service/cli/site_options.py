"""How `import`, `backup` and `restore` find a server and its archive."""

import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from evenhand.errors import InvalidInput
from evenhand_service.cli.admin_client import Admin

if TYPE_CHECKING:
    from evenhand_service.history.site import Site
    from evenhand_service.results.lasting_notes import LastingNotes
    from evenhand_service.runtime.settings import Settings
    from evenhand_service.state.archive_location import Standing


class OverHttp:
    def __init__(self, admin: Admin) -> None:
        self._admin = admin

    def standing(self) -> "Standing":
        return self._standing("GET", "/v1/archive/location")

    def flush(self) -> "Standing":
        return self._standing("POST", "/v1/archive/flush")

    def notes(self) -> "LastingNotes":
        from evenhand_service.results.lasting_notes import LastingNotes

        return LastingNotes.model_validate(self._admin.call("GET", "/v1/archive/notes"))

    def _standing(self, method: str, path: str) -> "Standing":
        from evenhand_service.state.archive_location import Standing

        return Standing.model_validate(self._admin.call(method, path))


@contextmanager
def opening_site(url: str | None, settings: "Settings", *, create: bool = False) -> Iterator["Site"]:
    """The first of: `url`, a cluster's Redis, the data directory's server, and the default server.

    With `create`, a data directory that no server has used is made.
    """
    from evenhand_service.history.site import ThroughStore, is_embedded, is_served, running_site, stopped_site

    embedded, served = is_embedded(settings), is_served(settings)
    if embedded and url is None and not settings.cluster:
        _require_namespace(settings)
    if url is None and (settings.cluster or (embedded and served)):
        with closing(ThroughStore(settings)) as server:
            yield running_site(settings, server)
    elif url or served or ("data_dir" not in settings.model_fields_set and _listens(settings.port)):
        yield running_site(settings, OverHttp(Admin(url, settings.data_dir)))
    elif embedded or (create and not any(settings.data_dir.glob("versions/cluster-*"))):
        with stopped_site(settings) as site:
            yield site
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
