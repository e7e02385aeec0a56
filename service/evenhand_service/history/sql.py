"""Values as SQL literals, in DuckDB's dialect. Nothing that a user wrote enters a query in any other way."""

from collections.abc import Iterable


def text(value: str) -> str:
    """A NUL character would end the statement, so it is spelled out."""
    parts = ["'" + part.replace("'", "''") + "'" for part in value.split("\0")]
    return parts[0] if len(parts) == 1 else f"({' || chr(0) || '.join(parts)})"


def one_of(column: str, values: Iterable[str | int]) -> str:
    listed = ", ".join(text(each) if isinstance(each, str) else f"{each:d}" for each in sorted(set(values)))
    return f"{column} in ({listed})" if listed else "false"


def double(value: float) -> str:
    """With an exponent, since both engines read a plain fraction as a decimal."""
    return f"{value:.17e}"


def since(time_ms: int) -> str:
    """A condition that lets the engine skip older row groups. It admits the whole of that second."""
    return f"time >= to_timestamp({max(time_ms, 0) // 1000})"


def before(time_ms: int) -> str:
    """The same for later row groups."""
    return f"time < to_timestamp({max(time_ms, 0) // 1000 + 1})"
