"""The admin routes that `import`, `backup` and `restore` use. The data goes straight to the archive."""

from fastapi import APIRouter

from evenhand_service.api.dependencies import ADMIN, Worker
from evenhand_service.api.worker_state import WorkerState
from evenhand_service.results.lasting_notes import LastingNotes, read_lasting_notes
from evenhand_service.state.archive_location import ServerState, read_server_state, request_flush

router = APIRouter(tags=["Data"], dependencies=[ADMIN])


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


def _server_state(worker: WorkerState) -> ServerState:
    settings = worker.settings
    return read_server_state(
        worker.store, settings.namespace, settings.cluster, worker.config_sync.partitions()
    )
