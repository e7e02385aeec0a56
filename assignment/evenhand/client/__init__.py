"""The Python client.

`Client` and `AsyncClient` differ only in how they wait. `Core` has the logic of both: it validates a call,
and then decides from the polled snapshot or asks the server. All I/O is on background threads, so no
network delay, not even a slow DNS lookup, can block a caller past its deadline.
"""

from evenhand.client.assignment import Assignment
from evenhand.client.clients import AsyncClient, Client
from evenhand.client.core import Stats
from evenhand.errors import InvalidMessage

__all__ = ["Assignment", "AsyncClient", "Client", "InvalidMessage", "Stats"]
