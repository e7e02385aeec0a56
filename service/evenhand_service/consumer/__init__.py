"""The process that archives records and keeps results current. Importing the package loads nothing heavy."""

from evenhand_service.settings import Settings


def run(settings: Settings) -> None:
    """Consume until SIGTERM or SIGINT. An error that retrying cannot cure is logged, and exits with 1."""
    from evenhand_service.consumer.process import run_process

    run_process(settings)
