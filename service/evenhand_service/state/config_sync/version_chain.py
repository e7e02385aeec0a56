"""The version chain: a stored version is named by its digest, which covers the digests of its ancestors.

Numbers alone cannot tell "behind" from "diverged" once a store has been rewound. Digests can.

A record holds its version's config whole. Of what grows with age (the phases, the ancestors' digests and the
list of revisions) it holds only what is new since its base. A record of format 1 or 2 has no base.
"""

import base64
import hashlib
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import NamedTuple, Self

import orjson

from evenhand.config.fields import Model
from evenhand.versions.model import FORMAT, Action, Phase, Version
from evenhand_service.runtime.format_versions import require_format
from evenhand_service.state.config_sync.phase_delta import FIRST_FORMAT, PhaseDelta, base_number

_WHOLE_FORMAT = 1
"""The format of the record around a version of format 1 or 2."""


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def compressed(data: bytes) -> bytes:
    """A record as it is kept. It is still JSON with a format, by which an earlier release refuses it."""
    if (number := orjson.loads(data)["format"]) == _WHOLE_FORMAT:
        return data
    return orjson.dumps({"format": number, "zlib": base64.b64encode(zlib.compress(data)).decode()})


def decompressed(kept: bytes) -> bytes:
    """The record, which is what a digest covers. One that is damaged or not compressed is left as it is."""
    with suppress(KeyError, TypeError, ValueError, zlib.error):
        return zlib.decompress(base64.b64decode(orjson.loads(kept)["zlib"]))
    return kept


class Revision(NamedTuple):
    """What the history lists of a version."""

    version: int
    time_ms: int
    author: str
    action: Action
    note: str


def revision_of(data: bytes) -> Revision:
    """Reads a record without its base."""
    version = orjson.loads(orjson.loads(data)["version"])
    return Revision(*(version[name] for name in Revision._fields))


class _Record(Model):
    format: int = FORMAT
    base: tuple[int, str] | None  # its number and digest
    earlier: tuple[str, ...]  # the digests of the versions between the base and this one
    set_aside: tuple[str, ...]
    revisions: tuple[Revision, ...]  # of the versions after the base, up to and including this one
    phases: PhaseDelta
    version: str  # JSON with no phases, as text, so that it is not parsed where the record is only a base


@dataclass(frozen=True, eq=False)
class Link:
    """A decoded record. Its tuples hold only what is new since its base."""

    data: bytes = field(repr=False)
    number: int
    digests: tuple[str, ...]
    set_aside: tuple[str, ...]
    revisions: tuple[Revision, ...]
    """Empty in a record of format 1 or 2."""
    phases: list[Phase] = field(repr=False)

    @property
    def digest(self) -> str:
        return self.digests[-1]


Fetch = Callable[[int, str], bytes | None]
"""Returns the record with that number and digest, or None if it is lost."""


@dataclass(frozen=True, eq=False)
class ChainedVersion:
    links: tuple[Link, ...]
    """Every record that it is rebuilt from. Each is the base of the next, and the last is its own."""

    @classmethod
    def decode(cls, data: bytes, fetch: Fetch, decoded: Mapping[str, tuple[Link, ...]]) -> Self | None:
        """None if a base is lost. Bases that are in `decoded` are shared, and not fetched."""
        records: list[bytes] = []
        links: tuple[Link, ...] = ()
        while True:
            stored = orjson.loads(data)
            require_format("The config history", stored["format"], FORMAT)
            if stored["format"] == _WHOLE_FORMAT:
                digests = (*stored["earlier"], digest_of(data))
                phases = Version.model_validate_json(stored["version"]).phases
                links = (Link(data, len(digests), digests, tuple(stored["set_aside"]), (), phases),)
                break
            records.append(data)
            if stored["base"] is None or (links := decoded.get(stored["base"][1], ())):
                break
            if (base := fetch(*stored["base"])) is None:
                return None
            data = base
        for data in reversed(records):
            record = _Record.model_validate_json(data)
            links += (_link(data, record, record.phases.applied_to(links[-1].phases if links else ())),)
        return cls(links)

    @classmethod
    def after(cls, parent: Self | None, version: Version, *, setting_aside: Self | None = None) -> Self:
        """A history always gives the same bytes, so one restored from the archive keeps its digests."""
        links = parent.links if parent else ()
        if version.version != (number := links[-1].number if links else 0) + 1:
            raise ValueError(f"Version {version.version} cannot follow version {number}.")
        if version.format < FIRST_FORMAT:
            return cls((_whole(parent.lineage if parent else (), version),))
        # A record in an earlier format is whole, so it can be a base wherever it lies.
        kept = sum(link.number <= base_number(version.version) or not link.revisions for link in links)
        bases, since = links[:kept], links[kept:]
        merged = set(setting_aside.known) - set(parent.known) if parent and setting_aside else ()
        revision = Revision(*(getattr(version, name) for name in Revision._fields))
        record = _Record(
            base=(bases[-1].number, bases[-1].digest) if bases else None,
            earlier=tuple(digest for link in since for digest in link.digests),
            set_aside=(*(digest for link in since for digest in link.set_aside), *sorted(merged)),
            revisions=(*(each for link in since for each in link.revisions), revision),
            phases=PhaseDelta.between(bases[-1].phases if bases else (), version.phases),
            version=version.model_copy(update={"phases": []}).model_dump_json(),
        )
        return cls((*bases, _link(record.model_dump_json().encode(), record, version.phases)))

    @property
    def data(self) -> bytes:
        return self.links[-1].data

    @property
    def digest(self) -> str:
        return self.links[-1].digest

    @cached_property
    def version(self) -> Version:
        version = Version.model_validate_json(orjson.loads(self.data)["version"])
        return version.model_copy(update={"phases": self.links[-1].phases})

    @cached_property
    def lineage(self) -> tuple[str, ...]:
        """The digests of versions 1, 2 and so on, up to and including this one."""
        return tuple(chain.from_iterable(link.digests for link in self.links))

    @property
    def known(self) -> tuple[str, ...]:
        """Itself, its ancestors, and the versions that diverged from them and have been merged in."""
        return self.lineage + tuple(chain.from_iterable(link.set_aside for link in self.links))

    def decoded(self) -> dict[str, tuple[Link, ...]]:
        """The links of itself and of each base, by digest."""
        return {link.digest: self.links[: index + 1] for index, link in enumerate(self.links)}

    def revisions(self) -> Iterator[Revision]:
        """The latest first, as far back as the last version in format 1 or 2."""
        return chain.from_iterable(reversed(link.revisions) for link in reversed(self.links))


def _link(data: bytes, record: _Record, phases: list[Phase]) -> Link:
    digests = (*record.earlier, digest_of(data))
    return Link(data, record.revisions[-1].version, digests, record.set_aside, record.revisions, phases)


def _whole(earlier: tuple[str, ...], version: Version) -> Link:
    """The record that formats 1 and 2 wrote."""
    text = version.model_dump_json()
    data = orjson.dumps({"format": _WHOLE_FORMAT, "earlier": earlier, "set_aside": [], "version": text})
    return Link(data, version.version, (*earlier, digest_of(data)), (), (), version.phases)
