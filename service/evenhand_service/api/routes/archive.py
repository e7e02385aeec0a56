"""The admin routes that `import`, `backup` and `restore` use. The data goes straight to the archive."""

from fastapi import APIRouter
from pydantic import TypeAdapter

from evenhand.protocol.parsing import Parser
from evenhand_service.api.dependencies import ADMIN, Author, Body, Worker
from evenhand_service.api.openapi import RequestBody
from evenhand_service.api.worker_state import WorkerState
from evenhand_service.people.audit import ImportNotice
from evenhand_service.results.lasting_notes import LastingNotes, read_lasting_notes
from evenhand_service.state.archive_location import ServerState, read_server_state, request_flush

router = APIRouter(tags=["Data"], dependencies=[ADMIN])

_NOTICE = Parser(TypeAdapter(ImportNotice))
BODIES = {"record_import": RequestBody(_NOTICE.adapter)}


@router.get("/v1/archive/location")
def get_archive_location(worker: Worker) -> ServerState:
    """Where the archive is, and how far each partition's results have got."""
    return _server_state(worker)


@router.post("/v1/archive/flush")
def flush_archive(worker: Worker) -> ServerState:
    """Ask the consumers to archive the events that they hold in memory. It does not wait for them."""
    state = _server_state(worker)
    request_flush(worker.store)
    return state


@router.get("/v1/archive/notes")
def get_lasting_notes(worker: Worker) -> LastingNotes:
    """What the store holds that cannot be recomputed from the archive, for a backup."""
    return read_lasting_notes(worker.settings, worker.store)


@router.post("/v1/archive/imports")
def record_import(worker: Worker, author: Author, body: Body) -> ImportNotice:
    """Enter an import in the audit log. `evenhand import` does so before any of its rows count."""
    notice = _NOTICE.parse(body)
    worker.audit.record(author, "import", "import", notice.detail)
    return notice


def _server_state(worker: WorkerState) -> ServerState:
    settings = worker.settings
    return read_server_state(
        worker.store, settings.namespace, settings.cluster, worker.config_sync.partitions()
    )
