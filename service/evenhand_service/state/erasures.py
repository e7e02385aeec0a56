"""The notes by which an erasure is requested and followed. They hold unit keys, and never a unit's id."""

import hashlib
import secrets
import struct
from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, Field, field_validator

from evenhand.protocol.records import unit_key
from evenhand_service.runtime.format_versions import require_format
from evenhand_service.state.stores import Store

FORMAT = 1
MAX_UNITS = 100_000
REQUESTS = "erasure-requests"
"""An `ErasureRequest` by id, until it is done. Every node keeps a copy, to restore an emptied store."""
PROGRESS = "erasures"
"""An `ErasureProgress` by id, written by the maintenance thread."""
NODES = "nodes"
"""A `Node` by name, for each whose journal may hold records. One that stops with none removes its own."""
SILENT_MS = 10_000
"""A node that has not written its note for this long is down."""
STEPS = 5


class ErasureRequest(BaseModel, frozen=True, ser_json_bytes="base64", val_json_bytes="base64"):
    format: int = FORMAT
    id: str
    requested_ms: int
    unit_type: str
    packed_keys: bytes
    """Little-endian 64-bit unit keys, in the order given."""

    @classmethod
    def of(cls, unit_type: str, units: Sequence[str], idempotency_key: str | None, now_ms: int) -> Self:
        """The idempotency key is hashed too, as a caller may have built it from a unit's id."""
        packed = struct.pack(f"<{len(units)}q", *(unit_key(unit_type, unit) for unit in units))
        digest = hashlib.sha256(packed + (idempotency_key or secrets.token_hex()).encode())
        return cls(id=digest.hexdigest()[:24], requested_ms=now_ms, unit_type=unit_type, packed_keys=packed)

    @property
    def keys(self) -> tuple[int, ...]:
        return struct.unpack(f"<{len(self.packed_keys) // 8}q", self.packed_keys)

    @field_validator("format")
    @classmethod
    def _is_readable(cls, number: int) -> int:
        require_format("An erasure request", number, FORMAT)
        return number


class ConfigMention(BaseModel, frozen=True):
    index: int = Field(description="The unit's position in the request's `units`.")
    field: str
    version: int = Field(description="The first version in which that field names it.")


class ErasureProgress(BaseModel, frozen=True):
    id: str
    requested_ms: int
    unit_type: str
    units: int = Field(description="How many different ones were given.")
    done: bool = False
    step: int = Field(0, description=f"How many of the {STEPS} steps are complete.")
    waiting_for: str | None = Field(description="Null once it is done.")
    records: int | None = Field(None, description="How many were removed. Null until they have been.")
    in_config: tuple[ConfigMention, ...] = Field(
        (), description="Where the config's history, which stays, names the units. Given once it is done."
    )

    @classmethod
    def of(cls, request: ErasureRequest) -> Self:
        """The progress of a request that nothing has been done for."""
        return cls(
            id=request.id,
            requested_ms=request.requested_ms,
            unit_type=request.unit_type,
            units=len(set(request.keys)),
            waiting_for="the history process to finish its current work",
        )


class Node(BaseModel, frozen=True):
    host: str
    seen_ms: int
    cleared: frozenset[str] = frozenset()
    """The requests for which no journal segment remains that was written before the node learnt of them."""


def read_request(store: Store, id: str) -> ErasureRequest | None:
    return ErasureRequest.model_validate_json(note) if (note := store.note(REQUESTS, id)) else None


def read_progress(store: Store, id: str) -> ErasureProgress | None:
    return ErasureProgress.model_validate_json(note) if (note := store.note(PROGRESS, id)) else None


def read_nodes(store: Store) -> dict[str, Node]:
    return {name: Node.model_validate_json(note) for name, note in store.notes(NODES).items()}


def is_done(store: Store, id: str) -> bool:
    return (progress := read_progress(store, id)) is not None and progress.done
