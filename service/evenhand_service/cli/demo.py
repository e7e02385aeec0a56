"""`evenhand demo`."""

from typing import Annotated

import typer


def demo(
    exit_when_done: Annotated[bool, typer.Option("--exit", help="Stop after printing the reports.")] = False,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, show_default="8000, or any free port if that is taken")
    ] = None,
) -> None:
    """Run four experiments with known effects on a simulated recommender, and print their reports."""
    from evenhand_service.cli.demo_runner import run_demo

    run_demo(port, keep_serving=not exit_when_done)
