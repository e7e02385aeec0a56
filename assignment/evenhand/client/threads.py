"""All of a client that belongs to one process. A forked child makes its own, and leaves its parent's."""

from dataclasses import dataclass

from evenhand.client.couriers import Couriers
from evenhand.client.http import Endpoint
from evenhand.client.outbox import Outbox
from evenhand.client.poller import Poller
from evenhand.client.troubles import Trouble


@dataclass(frozen=True)
class Options:
    endpoint: Endpoint
    local: bool
    deadline_s: float
    poll_interval_s: float
    flush_interval_s: float
    max_queue_bytes: int

    def __post_init__(self) -> None:
        for name in ("deadline_s", "poll_interval_s", "flush_interval_s"):
            if not isinstance(value := getattr(self, name), int | float) or not 0 < value <= 86_400:
                raise ValueError(f"{name} must be a number of seconds above 0, up to a day. Got {value!r}.")
        if not isinstance(self.max_queue_bytes, int) or self.max_queue_bytes < 1:
            raise ValueError(f"max_queue_bytes must be a positive integer. Got {self.max_queue_bytes!r}.")


class Threads:
    def __init__(self, options: Options, parent: "Threads | None") -> None:
        endpoint = options.endpoint
        self.outbox = Outbox(endpoint, options.flush_interval_s, options.max_queue_bytes)
        self.couriers = Couriers(endpoint, options.deadline_s)
        inherited = parent.poller if parent else None
        self.poller: Poller | None = None
        if options.local:
            self.poller = Poller(endpoint, options.poll_interval_s, inherited)
        self.fallbacks = Trouble("served the caller's defaults")

    def start(self) -> None:
        self.outbox.thread.start()
        if self.poller:
            self.poller.thread.start()

    def close(self, timeout_s: float) -> None:
        if self.poller:
            self.poller.close()
        self.couriers.close()
        self.outbox.close(timeout_s)
        self.fallbacks.report(at_once=True)
