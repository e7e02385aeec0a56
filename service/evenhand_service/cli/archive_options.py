"""The options of the commands that read the archive, and how they open it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from evenhand.errors import InvalidInput
from evenhand_analysis.formatting import count
from evenhand_service.cli.output import say
from evenhand_service.cli.progress import progress_bar
from evenhand_service.runtime.clock import now_ms

if TYPE_CHECKING:
    from evenhand_service.history.reading import Reading

WAIT_S = 60.0

ServerDir = Annotated[
    Path | None, typer.Option(metavar="DIR", help="An embedded server's.", show_default=".evenhand")
]
Location = Annotated[
    str | None, typer.Option(metavar="PATH_OR_URL", help="The archive.", show_default="DIR/archive")
]
Namespace = Annotated[str | None, typer.Option(metavar="NAME", show_default="evenhand")]
Redis = Annotated[str | None, typer.Option(metavar="URL", help="A cluster's, to reach its consumers.")]
Kafka = Annotated[str | None, typer.Option(metavar="HOSTS", help="A cluster's.")]
Engine = Annotated[
    str | None,
    typer.Option(
        metavar="URL", help="A Spark master or Spark Connect server for history.", show_default="DuckDB"
    ),
]
Wait = Annotated[
    float,
    typer.Option(
        metavar="SECONDS", min=0, help="For the latest events to be archived. 0 reads the archive as it is."
    ),
]


@contextmanager
def reading(wait_s: float, **options: object) -> Iterator["Reading"]:
    """Opens the archive with `options` as settings, and afterwards warns of any missing records."""
    from evenhand_service.history.reading import read_archive
    from evenhand_service.runtime.settings import Settings

    try:
        with (
            progress_bar() as show,
            read_archive(Settings.load(**options), wait_s, partial(show, "Reading the archive")) as opened,
        ):
            yield opened
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InvalidInput(str(error)) from None
    if not wait_s:
        say("The archive was read as it is: it may lack the last two minutes, and any backlog.", err=True)
    if lost := sum(each.records for each in opened.snapshot.missing):
        say(f"The archive has gaps: {count(lost, 'record')} could not be read.", err=True)


def since_ms(text: str | None) -> int:
    from evenhand.config.fields import duration_ms

    if text is None:
        return 0
    with suppress(ValueError):
        return now_ms() - duration_ms(text)
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidInput(
            f"--since is {text[:60]!r}. Give a span such as 7d, a date or a time, as in 2027-01-02T10:00:00Z."
        ) from None
    return round(time.replace(tzinfo=time.tzinfo or UTC).timestamp() * 1000)
