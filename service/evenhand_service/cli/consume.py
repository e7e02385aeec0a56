"""`evenhand consume`: a cluster's consumer process."""

from pathlib import Path
from typing import Annotated

import typer

from evenhand.errors import InvalidInput
from evenhand_service.cli.archive_options import Engine


def consume(
    redis: Annotated[str | None, typer.Option(metavar="URL", help="Redis, as redis://HOST:PORT.")] = None,
    kafka: Annotated[str | None, typer.Option(metavar="HOSTS", help="Brokers, as HOST:PORT,...")] = None,
    namespace: Annotated[
        str | None, typer.Option(metavar="NAME", help="The servers' namespace. Default: evenhand.")
    ] = None,
    data_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For working files. Default: .evenhand.")
    ] = None,
    archive: Annotated[
        str | None,
        typer.Option(
            metavar="PATH_OR_URL",
            help="A path or s3://BUCKET/PREFIX that all consumers share. Default: DIR/archive.",
        ),
    ] = None,
    engine: Engine = None,
) -> None:
    """Read events from Kafka, archive them and keep results current. Run several to share the work.

    Each option is also an EVENHAND_* variable.
    """
    from evenhand_service.runtime import memory

    memory.share_one_arena()
    with memory.importing():
        from evenhand_service.pipeline.consumer import process
        from evenhand_service.runtime.settings import Settings

    settings = Settings.load(
        redis=redis, kafka=kafka, namespace=namespace, data_dir=data_dir, archive=archive, engine=engine
    )
    if not settings.cluster:
        raise InvalidInput(
            "consume needs --redis and --kafka. In embedded mode, `evenhand serve` runs the consumer."
        )
    process.run(settings)
