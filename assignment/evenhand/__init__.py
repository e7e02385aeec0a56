"""Evenhand's Python client, with the config model and assignment engine that the server also uses."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evenhand.client import Assignment, AsyncClient, Client, InvalidMessage, Stats

__version__ = "0.1.0"  # Both distributions read their version from this line.
__all__ = ["Assignment", "AsyncClient", "Client", "InvalidMessage", "Stats"]


def __getattr__(name: str) -> object:
    """Imports the client on first use, because every command imports this package and few need it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("evenhand.client"), name)
