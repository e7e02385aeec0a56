"""How complete and how fresh the data behind a report is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Completeness:
    as_of_ms: int | None
    """When the stalest partition was last caught up with its events; None if one never has been."""
    quantiles_as_of_ms: int | None = None
    """The same for quantile metrics and breakdowns, which cost more and may refresh less often."""
    partitions: int = 1
    missing_partitions: tuple[int, ...] = ()
    """Partitions with no summary that fits the current config. There is no verdict while any is missing."""
    lag_events: int = 0
    """Events known to be on their way."""
    lost_events: int = 0
    """Acknowledged events that can never be counted, such as those that expired from Kafka unread."""
    unlogged_exposures: int = 0
    """Assignments that were answered while the journal could take no more."""
    dropped_events: int = 0
    """Events that callers say they lost before any server had acknowledged them."""
    set_aside: int = 0
    """Messages that were not records, or lay in the wrong partition. They may be events or only copies."""
