"""The events that a client has lost, and how many of them the server has heard of."""

from secrets import token_urlsafe
from typing import Any

from evenhand.client.clock import now_ms
from evenhand.messages import MAX_DROPPED


class Losses:
    """Its owner holds a lock around each use."""

    def __init__(self) -> None:
        self.total = 0
        self.confirmed = 0
        self._sender = token_urlsafe(9)
        self._since_ms = self._until_ms = 0

    def add(self, count: int) -> None:
        self._until_ms = now_ms()
        if self.total == self.confirmed:
            self._since_ms = self._until_ms
        self.total += count

    def fields(self) -> dict[str, Any]:
        """What the next batch says. The running total lets the server count a repeat once."""
        dropped = min(self.total - self.confirmed, MAX_DROPPED)
        if not dropped:
            return {"dropped": 0}
        span = {"since": self._since_ms, "until": self._until_ms}
        return {
            "dropped": dropped,
            "losses": {"sender": self._sender, "total": self.confirmed + dropped} | span,
        }

    def confirm(self, fields: dict[str, Any]) -> None:
        """The server has taken a batch with these fields."""
        if (said := fields.get("losses")) and said["total"] > self.confirmed:
            self.confirmed, self._since_ms = said["total"], said["until"]
