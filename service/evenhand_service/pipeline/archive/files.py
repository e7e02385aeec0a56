"""The archive's files, on a disk or in S3. Each appears whole or not at all, and never changes."""

import json

from evenhand.errors import InvalidInput
from evenhand_service.pipeline.archive.config_versions import ConfigVersions
from evenhand_service.pipeline.archive.inbox import EventFile, Inbox, VanishedFile, chain
from evenhand_service.pipeline.archive.parquet import FORMAT
from evenhand_service.pipeline.archive.storage import Storage
from evenhand_service.runtime.format_versions import require_format
from evenhand_service.runtime.settings import Settings

__all__ = ["Archive", "EventFile", "VanishedFile", "chain"]


class Archive(Inbox, ConfigVersions):
    """Every method blocks, and raises OSError when the storage fails."""

    def __init__(self, settings: Settings) -> None:
        self.storage = Storage(settings.archive_location, settings.namespace)

    def pin(self, partitions: int) -> None:
        """Record the partition count, and refuse another: a unit's records would lie in two partitions."""
        if self.partitions() is None:
            marker = {"format": FORMAT, "partitions": partitions}
            self.storage.write("archive.json", json.dumps(marker).encode())
        if (pinned := self.partitions()) != partitions:
            raise InvalidInput(
                f"The archive {self.storage.root} has {pinned} partitions, but the store has "
                f"{partitions}. Give --archive the archive that belongs to this store."
            )

    def partitions(self) -> int | None:
        """None until a consumer has used the archive."""
        if not any(entry.name == "archive.json" for entry in self.storage.list()):
            return None
        marker = json.loads(self.storage.read("archive.json"))
        require_format(f"The archive {self.storage.root}", marker["format"], FORMAT)
        return int(marker["partitions"])
