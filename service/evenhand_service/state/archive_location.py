"""Where the archive is and how far the consumers have got, for commands that go to the archive directly."""

import secrets

from pydantic import BaseModel, Field

from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.loss_log import read_missing
from evenhand_service.state.partition_status import FLUSH_REQUEST, assess, statuses
from evenhand_service.state.stores import Store

NOTE = ("archive", "location")


class Location(BaseModel, frozen=True):
    archive: str = Field(description="An absolute path, or an S3 URL without credentials.")
    host: str = Field(description="The machine on which that path is the archive.")
    token: str = Field(description="The archive holds the same, which tells it from any other, or a copy.")


class PartitionProgress(BaseModel, frozen=True):
    position: int
    version: int
    imports: int


class ServerState(BaseModel, frozen=True):
    namespace: str
    cluster: bool
    location: Location | None = Field(description="Null until the history process has said.")
    now_ms: int
    configured: bool = Field(description="Until there is a config, consumers publish nothing.")
    as_of_ms: int | None = Field(description="The consumers have read all that was acknowledged before this.")
    partitions: list[PartitionProgress | None]


def read_location(store: Store) -> Location | None:
    return Location.model_validate_json(note) if (note := store.note(*NOTE)) else None


def read_server_state(store: Store, namespace: str, cluster: bool, partitions: int) -> ServerState:
    found, now = statuses(store, partitions), now_ms()
    return ServerState(
        namespace=namespace,
        cluster=cluster,
        location=read_location(store),
        now_ms=now,
        configured=bool(store.head().digest),
        as_of_ms=assess(found, read_missing(store).values(), None, now).as_of_ms,
        partitions=[each and PartitionProgress.model_validate(each, from_attributes=True) for each in found],
    )


def request_flush(store: Store) -> None:
    store.put_note(*FLUSH_REQUEST, secrets.token_bytes(8))
