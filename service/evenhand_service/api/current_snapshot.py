"""The config snapshot and the weights that this worker assigns from, which a background thread refreshes."""

import asyncio
import threading
from time import monotonic

from evenhand.assign.engine import Snapshot
from evenhand_service.api.errors import RETRY_SOON, HttpProblem
from evenhand_service.state.bandit_weights import KnownWeights
from evenhand_service.state.config_sync.sync_and_restore import NO_CONFIG, ConfigSync

REFRESH_S = 0.25
CATCH_UP_S = 2.0


class CurrentSnapshot:
    def __init__(self, config_sync: ConfigSync, weights: KnownWeights) -> None:
        self.snapshot: Snapshot | None = None
        self.weights = weights
        self._config_sync = config_sync
        self._compiling = threading.Lock()
        self._confirmed_at = float("-inf")
        self.compile()

    def require(self) -> Snapshot:
        if self.snapshot is None:
            raise HttpProblem(503, "no_config", NO_CONFIG, headers=RETRY_SOON)
        return self.snapshot

    def refresh(self) -> None:
        """Blocks. If the store cannot be reached this raises, and the last snapshot goes on serving."""
        asked_at = monotonic()
        try:
            self._config_sync.refresh()
        finally:
            self.compile()
        self._confirmed_at = max(self._confirmed_at, asked_at)
        if self.snapshot and self.snapshot.bandits:
            fetched = self.weights.fetch()
            with self._compiling:
                self.weights.adopt(self.snapshot.version, fetched)
                self.snapshot.reweigh(self.weights.current)

    def compile(self) -> None:
        """Blocks. Compiles the config sync's current version if it is new, and swaps it in atomically."""
        with self._compiling:
            current = self._config_sync.current
            if current is not None and (self.snapshot is None or self.snapshot.version is not current):
                self.snapshot = Snapshot(current, self.weights.current)
                self.weights.adopt(current, {})

    async def catch_up(self) -> None:
        """Wait until the snapshot includes every version that was applied before this call.

        It waits for the periodic refresh, so that a flood of callers puts no extra load on the store.
        """
        asked_at = monotonic()
        while self._confirmed_at < asked_at:
            if monotonic() > asked_at + CATCH_UP_S:
                raise HttpProblem(
                    503,
                    "config_unconfirmed",
                    "An exposure names a phase that this server has not heard of, and the store cannot be "
                    "reached to check it. No event was taken. Send them again shortly.",
                    headers=RETRY_SOON,
                )
            await asyncio.sleep(REFRESH_S / 10)
