"""The Python client.

`Client` and `AsyncClient` differ only in how they wait. `Core` holds the logic for both: it checks a call,
and then decides from the polled snapshot or asks the server. All I/O is on background threads, so nothing
that the network does, a slow name look-up included, can hold a caller past its deadline.
"""

from evenhand.client.assignment import Assignment
from evenhand.client.clients import AsyncClient, Client
from evenhand.client.core import Stats
from evenhand.errors import InvalidMessage

__all__ = ["Assignment", "AsyncClient", "Client", "InvalidMessage", "Stats"]
