"""Terminal output for commands. Control characters in users' text are escaped, and markup is not read."""

import json
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from evenhand.formatting import printable
from evenhand_analysis.formatting import aligned

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Html = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write the report as one self-contained page.")
]


def say(text: str = "", *, err: bool = False) -> None:
    typer.echo("\n".join(map(printable, text.split("\n"))), err=err)


def screen() -> tuple[int, bool]:
    """Standard output's width, and whether it takes colour."""
    return shutil.get_terminal_size().columns, sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def author_of(entry: Mapping[str, Any]) -> str:
    return f"{entry['author']} (self-declared)" if entry.get("self_declared") else str(entry["author"])


def print_json(value: object) -> None:
    typer.echo(json.dumps(value, indent=2, allow_nan=False))


def write_html(path: Path, template: str, **context: object) -> None:
    from evenhand_service.dashboard.rendering import standalone

    path.write_text(standalone(template, **context), "utf-8")
    say(f"Wrote {path}.", err=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Aligned columns with one row a line, however narrow the terminal, so that grep works."""
    typer.echo("\n".join(aligned([[printable(str(cell)) for cell in row] for row in (header, *rows)])))
