"""The process that archives records and keeps results current. Importing the package loads nothing heavy."""

import sys

from evenhand_service.settings import Settings


def run(settings: Settings) -> None:
    """Consume until SIGTERM or SIGINT. An error that retrying cannot cure is logged, and exits with 1."""
    # Where pandas is installed, Arrow imports it just to look for its types, which would double the start-up.
    sys.modules.setdefault("pandas", None)  # type: ignore[arg-type]
    from evenhand_service.consumer.process import run_process

    run_process(settings)
