"""Publishing where the archive is, so that a command can find it and tell that it is this server's."""

import hashlib
import secrets
import socket
from pathlib import Path
from urllib.parse import urlsplit

from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.archive_location import NOTE, Location, read_location
from evenhand_service.state.partition_status import FLUSH_REQUEST
from evenhand_service.state.stores import Store

TOKEN_FILE = "location-token"
_PROCESS = secrets.token_bytes(16)


def publish_location(settings: Settings, store: Store, archive: Archive) -> None:
    """The history process calls this about once a second. It writes only when something has changed.

    The token changes with each start and each request to flush, so a copy of the archive soon lacks it.
    """
    token = hashlib.sha256(_PROCESS + (store.note(*FLUSH_REQUEST) or b"")).hexdigest()[:32]
    location = Location(archive=_absolute(settings.archive_location), host=socket.gethostname(), token=token)
    if read_location(store) != location:
        archive.storage.write(TOKEN_FILE, token.encode())
        store.put_note(*NOTE, location.model_dump_json().encode())


def holds_token(archive: Archive, location: Location) -> bool:
    try:
        return archive.storage.read(TOKEN_FILE) == location.token.encode()
    except FileNotFoundError:
        return False


def without_credentials(location: str) -> str:
    scheme, is_url, rest = location.partition("://")
    if not is_url or "@" not in urlsplit(location).netloc:
        return location
    return f"{scheme}://{rest.removeprefix(urlsplit(location).netloc.rpartition('@')[0] + '@')}"


def _absolute(location: str) -> str:
    return without_credentials(location) if "://" in location else str(Path(location).absolute())
