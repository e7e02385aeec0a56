"""The version chain: a stored version is named by its digest, and lists the digests of its ancestors.

Numbers alone cannot tell "behind" from "diverged" once a store has been rewound. Digests can.
"""

import hashlib
from dataclasses import dataclass
from typing import Self

import orjson

from evenhand.versions.model import FORMAT as VERSION_FORMAT
from evenhand.versions.model import Version
from evenhand_service.runtime.format_versions import require_format

FORMAT = 1


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


@dataclass(frozen=True)
class ChainedVersion:
    data: bytes
    digest: str
    version: Version
    lineage: tuple[str, ...]
    """The digests of versions 1, 2 and so on, up to and including this one."""
    set_aside: tuple[str, ...]
    """The digests of versions that diverged from this history, and have been merged into it."""

    @classmethod
    def decode(cls, data: bytes) -> Self:
        stored = orjson.loads(data)
        require_format("The config history", stored["format"], FORMAT)
        require_format("The config", orjson.loads(stored["version"])["format"], VERSION_FORMAT)
        digest = digest_of(data)
        version = Version.model_validate_json(stored["version"])
        return cls(data, digest, version, (*stored["earlier"], digest), tuple(stored["set_aside"]))

    @classmethod
    def after(cls, parent: Self | None, version: Version, *, setting_aside: Self | None = None) -> Self:
        earlier = parent.lineage if parent else ()
        if version.version != len(earlier) + 1:
            raise ValueError(f"Version {version.version} cannot follow version {len(earlier)}.")
        known = {digest for chained in (parent, setting_aside) if chained for digest in chained.known}
        stored = {
            "format": FORMAT,
            "earlier": earlier,
            "set_aside": sorted(known - set(earlier)),
            # As text, so that pydantic alone decides how its values are written and read.
            "version": version.model_dump_json(),
        }
        return cls.decode(orjson.dumps(stored))

    @property
    def known(self) -> tuple[str, ...]:
        """Every version that this one supersedes, and itself."""
        return self.lineage + self.set_aside
