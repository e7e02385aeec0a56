"""`evenhand import`: add events of any age from files."""

from dataclasses import asdict
from typing import Annotated

import typer

from evenhand_service.cli import archive_options
from evenhand_service.cli.admin_client import Author, Url, login
from evenhand_service.cli.installation_options import opening_installation, storage_errors
from evenhand_service.cli.output import Json, print_json, say
from evenhand_service.cli.progress import progress_bar
from evenhand_service.cli.read_options import Decimal, Delimiter, Encoding, Sheet


def import_events(
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="Tables or globs, with type, unit and time."),
    ],
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Leave this column out. It may be repeated.")
    ] = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    sheet: Sheet = None,
    url: Url = None,
    wait: archive_options.Wait = archive_options.WAIT_S,
    data_dir: archive_options.ServerDir = None,
    archive: archive_options.Location = None,
    namespace: archive_options.Namespace = None,
    redis: archive_options.Redis = None,
    kafka: archive_options.Kafka = None,
    author: Author = None,
    as_json: Json = False,
) -> None:
    """Add events of any age from files, all or none. Repeating it adds nothing."""
    from evenhand_service.history.import_files import import_files
    from evenhand_service.runtime.settings import Settings
    from evenhand_service.tables.reader import expand

    paths = expand(files)
    settings = Settings.load(
        data_dir=data_dir, archive=archive, namespace=namespace, redis=redis, kafka=kafka
    )
    with (
        storage_errors(),
        opening_installation(url, settings, create=True, author=author or login()) as installation,
        progress_bar() as show,
    ):
        counts = import_files(
            installation,
            paths,
            ignore or (),
            wait,
            show,
            encoding=encoding,
            delimiter=delimiter,
            decimal=decimal,
            sheet=sheet,
        )
    if as_json:
        print_json(asdict(counts))
        return
    say(
        f"Read {counts.read:,} {'row' if counts.read == 1 else 'rows'}: {counts.new:,} new, "
        f"{counts.already_present:,} already present, {counts.erased:,} erased, "
        f"{counts.older_than_retention:,} older than retention."
    )
    if not installation.running:
        say(f"No server is running, so they are in the archive of {settings.data_dir}, for when it starts.")
