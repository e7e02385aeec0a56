"""`evenhand backup`: copy all that a service keeps, while it serves."""

from dataclasses import asdict
from typing import Annotated

import typer

from evenhand_service.cli import archive_options
from evenhand_service.cli.admin_client import Url
from evenhand_service.cli.installation_options import opening_installation, storage_errors
from evenhand_service.cli.output import Json, print_json, say
from evenhand_service.cli.progress import progress_bar

_NAMES_SHOWN = 5

Place = Annotated[str, typer.Argument(metavar="DIR", help="A path, or s3://BUCKET/PREFIX.")]


def backup(
    place: Place,
    verify: Annotated[
        bool, typer.Option("--verify", help="Also read the earlier backup's files, and replace any damaged.")
    ] = False,
    url: Url = None,
    wait: archive_options.Wait = archive_options.WAIT_S,
    data_dir: archive_options.ServerDir = None,
    archive: archive_options.Location = None,
    namespace: archive_options.Namespace = None,
    redis: archive_options.Redis = None,
    kafka: archive_options.Kafka = None,
    as_json: Json = False,
) -> None:
    """Copy the events, config and results, while serving. It brings an earlier backup in DIR up to date."""
    from evenhand_service.history.backup import back_up
    from evenhand_service.history.backup_files import BackupFiles
    from evenhand_service.runtime.settings import Settings

    settings = Settings.load(
        data_dir=data_dir, archive=archive, namespace=namespace, redis=redis, kafka=kafka
    )
    with storage_errors(), opening_installation(url, settings) as installation, progress_bar() as show:
        done = back_up(installation, target := BackupFiles(place), wait, show, verify=verify)
    if as_json:
        print_json(asdict(done))
    else:
        say(
            f"Backed up to {target.location}: {files(done.files, done.size_bytes)}, "
            f"of which {files(done.copied_files, done.copied_bytes)} had to be copied."
        )
    if not wait:
        say("The archive was copied as it is: it may lack the last two minutes, and any backlog.", err=True)
    if done.damaged_files:
        say(f"The backup lacks the archive's damaged files: {some(done.damaged_files)}.", err=True)
    if done.repairable_files:
        say(
            f"The backup has sound copies of the archive's damaged files: {some(done.repairable_files)}. "
            "`evenhand restore --repair` puts them back.",
            err=True,
        )


def files(number: int, size_bytes: int) -> str:
    return f"{number:,} {'file' if number == 1 else 'files'} ({size_bytes / 1e6:,.1f} MB)"


def some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if names[_NAMES_SHOWN:] else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
