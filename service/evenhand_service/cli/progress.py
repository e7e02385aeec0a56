"""Progress of long work, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from evenhand.formatting import printable
from evenhand_service.cli.output import say

_LOG_EVERY_S = 10


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float | None], None]]:
    """Yields `show(doing, share_done)`. A terminal gets a progress bar, and a log gets periodic lines."""
    if not sys.stderr.isatty():
        said_at = time.monotonic()

        def log(doing: str, share: float | None) -> None:
            nonlocal said_at
            if time.monotonic() - said_at >= _LOG_EVERY_S:
                said_at = time.monotonic()
                say(doing if share is None else f"{doing}: {share:.0%}", err=True)

        yield log
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Reading", total=None)
        yield lambda doing, share: bar.update(
            task, description=printable(doing), completed=share, total=None if share is None else 1
        )
