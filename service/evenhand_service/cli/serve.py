"""`evenhand serve`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from evenhand_service.cli.archive_options import Engine


def serve(
    config: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            help="Apply this file's or directory's changes, or else serve the last one. Embedded mode only.",
        ),
    ] = None,
    data_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Where this node keeps its data.  [default: .evenhand]")
    ] = None,
    host: Annotated[
        str | None,
        Option(help="Beyond loopback, set EVENHAND_API_KEY and EVENHAND_ADMIN_TOKEN.  [default: 127.0.0.1]"),
    ] = None,
    port: Annotated[int | None, Option(help="[default: 8000]")] = None,
    workers: Annotated[int | None, Option(help="API processes: at most one a core.  [default: 1]")] = None,
    redis: Annotated[str | None, Option(metavar="URL", help="With --kafka, join a cluster.")] = None,
    kafka: Annotated[str | None, Option(metavar="HOSTS", help="HOST:PORT, with commas between.")] = None,
    namespace: Annotated[
        str | None, Option(metavar="NAME", help="The prefix of topics and keys.  [default: evenhand]")
    ] = None,
    engine: Engine = None,
) -> None:
    """Serve the API. Without --redis and --kafka, it needs no other server.

    Each option is also a variable, such as EVENHAND_DATA_DIR.
    """
    from evenhand_service.runtime.settings import Settings
    from evenhand_service.serving import node

    node.serve(
        Settings.load(
            config=config,
            data_dir=data_dir,
            host=host,
            port=port,
            workers=workers,
            redis=redis,
            kafka=kafka,
            namespace=namespace,
            engine=engine,
        )
    )
