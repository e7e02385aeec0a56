"""Reading the archive for people: events, units and logged choices, counted as reports count them."""


class ExportError(Exception):
    """The archive cannot give what was asked. The message says why, and the way forward."""
