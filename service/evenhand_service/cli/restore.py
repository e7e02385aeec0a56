"""`evenhand restore`: make a service from a backup, or repair a live archive from one."""

import logging
from contextlib import nullcontext
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from evenhand.errors import InvalidInput
from evenhand_analysis.formatting import clock, instant
from evenhand_service.cli import archive_options
from evenhand_service.cli.admin_client import Admin
from evenhand_service.cli.backup import Place, files, some
from evenhand_service.cli.installation_options import OverHttp, opening_installation, storage_errors
from evenhand_service.cli.output import Json, print_json, say
from evenhand_service.cli.progress import progress_bar

if TYPE_CHECKING:
    from evenhand_service.history.backup_files import BackupFiles, Index
    from evenhand_service.runtime.settings import Settings


def restore(
    place: Place,
    url: Annotated[
        str | None,
        typer.Option(
            envvar="EVENHAND_URL",
            help="A running server, whose erasures and revocations apply, or to repair.",
        ),
    ] = None,
    erasures_from: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH_OR_URL",
            help="An archive, data directory or later backup, whose erasures and revocations apply.",
        ),
    ] = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Put back only the damaged or missing files of a live archive.")
    ] = False,
    data_dir: archive_options.ServerDir = None,
    archive: archive_options.Location = None,
    namespace: Annotated[str | None, typer.Option(metavar="NAME", show_default="the backup's")] = None,
    redis: Annotated[str | None, typer.Option(metavar="URL", help="A cluster's, to restore it.")] = None,
    kafka: archive_options.Kafka = None,
    as_json: Json = False,
) -> None:
    """Restore a backup to an empty data directory, or to a cluster's empty archive."""
    from evenhand_service.history.backup_files import BackupFiles
    from evenhand_service.history.restore import read_index
    from evenhand_service.runtime.settings import Settings

    if repair and erasures_from:
        raise InvalidInput("A repair keeps the live archive's own erasures. Leave out --erasures-from.")
    settings = Settings.load(
        data_dir=data_dir, archive=archive, namespace=namespace, redis=redis, kafka=kafka
    )
    with storage_errors():
        index = read_index(backup := BackupFiles(place))
        if "namespace" not in settings.model_fields_set and not (repair and url):
            settings = settings.model_copy(update={"namespace": index.namespace})
        if repair:
            _repair(backup, index, url, settings, as_json)
        else:
            _restore(backup, index, url, erasures_from or [], settings, as_json)


def _restore(
    backup: "BackupFiles",
    index: "Index",
    url: str | None,
    places: list[str],
    settings: "Settings",
    as_json: bool,
) -> None:
    from evenhand_service.history import erasure_sources, revocation_sources
    from evenhand_service.history.installation import ArchiveElsewhere, running_installation, unserved
    from evenhand_service.history.restore import restore
    from evenhand_service.runtime.settings import Settings

    if settings.cluster and settings.archive is None:
        raise InvalidInput("Give --archive the place at which the cluster's consumers will find the archive.")
    # A running server warns when it has to fill an empty store. Here that is the task.
    logging.getLogger("evenhand_service.state.config_sync").setLevel(logging.ERROR)
    later = [each for place in places for each in erasure_sources.of_place(place, settings, index.namespace)]
    people = [notes for place in places if (notes := revocation_sources.of_place(place, index.namespace))]
    if url:
        # The options describe the target, so they say nothing about this server.
        try:
            source = running_installation(Settings.model_construct(), OverHttp(Admin(url, None)))
        except ArchiveElsewhere as error:
            hint = "Since --archive is the target here, give that as --erasures-from, in place of --url."
            raise InvalidInput(f"{error} {hint}") from None
        later += erasure_sources.of_installation(source)
        people.append(source.server.notes())
    index = index.model_copy(update={"notes": index.notes.with_people_of(people)})
    with nullcontext() if settings.cluster else unserved(settings), progress_bar() as show:
        done = restore(backup, index, settings, later, show)
    begun = clock(instant(index.begun_ms))
    if as_json:
        print_json(asdict(done) | {"erasures_given": bool(url or places), "namespace": settings.namespace})
    else:
        say(f"Restored the backup of {begun}: {files(done.files, done.size_bytes)}.")
        if url or places or done.erasures_applied:
            say(f"Later erasures: {done.erasures_applied:,}. Records removed: {done.records_erased:,}.")
        say(f"Now {_how_to_start(settings)}.")
    if not (url or places):
        say(
            f"No later erasures were given, so any unit erased since {begun} is back. To apply them, restore "
            "with --url or --erasures-from, or else erase those units again.",
            err=True,
        )
    if not people and (tokens := index.notes.valid_tokens):
        say(
            f"No later revocations were given. These tokens are valid, as they were at {begun}, unless a "
            f"node remembers otherwise: {', '.join(tokens)}. Revoke again any that was revoked since.",
            err=True,
        )
    if index.cluster and not settings.cluster:
        say(
            "This was a cluster's backup. To restore a cluster, give --redis, --kafka and --archive.",
            err=True,
        )


def _how_to_start(settings: "Settings") -> str:
    if settings.cluster:
        return f"start the consumers and nodes, with the namespace {settings.namespace}"
    options = [
        f"--data-dir {settings.data_dir}",
        *(["--archive with the same place"] if settings.archive else []),
    ]
    if settings.namespace != type(settings).model_fields["namespace"].default:
        options.insert(1, f"--namespace {settings.namespace}")
    return f"run: evenhand serve {' '.join(options)}"


def _repair(
    backup: "BackupFiles", index: "Index", url: str | None, settings: "Settings", as_json: bool
) -> None:
    from evenhand_service.history.repair import repair

    with opening_installation(url, settings) as installation, progress_bar() as show:
        done = repair(installation, backup, index, show)
    if as_json:
        print_json(asdict(done))
    elif done.repaired:
        say(f"Put back {len(done.repaired):,}: {some(done.repaired)}.")
    elif not done.not_in_backup:
        say("The archive has no damaged or missing files.")
    if done.not_in_backup:
        raise InvalidInput(f"The backup has no sound copy of {some(done.not_in_backup)}. Try another backup.")
