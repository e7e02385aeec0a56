"""The schemas of the API's replies, and of the admin routes' request bodies."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, JsonValue, StrictInt

from evenhand.assign.engine import Reason
from evenhand.config.fields import Model, Name
from evenhand.versions.model import Action, Version
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_service.people.principal import split_author
from evenhand_service.state.config_sync import version_chain

MAX_REASON = 1_000


class LayerAssignment(BaseModel):
    experiment: str | None
    phase: int | None
    arm: str | None
    params: dict[str, JsonValue] = Field(description="The layer's defaults, overlaid with the arm's.")
    reason: Reason
    rankers: dict[str, dict[str, JsonValue]] | None = Field(
        None, description="Only with the reason `interleave`: run each with its params, and merge the lists."
    )
    propensity: float | None = Field(None, description="Only from a bandit: the chance that `arm` had.")


class Assignment(BaseModel):
    config_version: int
    id: str | None = Field(None, description="Only if a bandit drew. Send it as `request` with the reward.")
    layers: dict[str, LayerAssignment]


class Assignments(BaseModel):
    results: list[Assignment] = Field(description="In the order of the requests.")


class PageItem(BaseModel):
    item: str | int
    arm: str | None = Field(description="The ranker that a click on it is credited to, if any.")


class Interleaved(BaseModel):
    items: list[PageItem]
    reason: Reason = Field(description="`interleave` if the lists were merged.")
    exposure: dict[str, JsonValue] | None = Field(
        None, description='Only with `"expose": false`: the event to send, if any, once the page is shown.'
    )


class Accepted(BaseModel):
    accepted: int
    received_at: int | None = Field(None, description="The server's clock, if the batch has clock_offset.")


class Probe(BaseModel):
    status: str


class WorkerStatus(BaseModel):
    worker: int
    config_version: int = Field(description="0 before the first config.")
    config_age_s: float = Field(description="Since the store last confirmed that version as the newest.")


class NodeStatus(BaseModel):
    mode: Literal["embedded", "cluster"]
    workers: list[WorkerStatus]
    journal_backlog_bytes: int
    journal_quota_bytes: int
    store_error: str | None = None
    consumers: Completeness | None = Field(None, description="Null while the store cannot be reached.")


class HaltRequest(Model):
    reason: Annotated[str, Field(max_length=MAX_REASON)] = ""
    arm: Name | None = Field(
        None, description="Of a bandit: remove only this arm, and leave the rest running."
    )


class PauseRequest(HaltRequest):
    pass


class ShipRequest(Model):
    arm: Name


class RollbackRequest(Model):
    version: Annotated[StrictInt, Field(ge=1)]


class Revision(BaseModel):
    """A version, without its config."""

    version: int
    time_ms: int
    author: str
    action: Action
    note: str
    self_declared: bool = Field(False, description="The author is only what the admin token's holder said.")

    @classmethod
    def of(cls, version: Version | version_chain.Revision) -> Self:
        author, self_declared = split_author(version.author)
        revision = cls.model_validate(version, from_attributes=True)
        return revision.model_copy(update={"author": author, "self_declared": self_declared})


class Committed(Revision):
    changed: bool = Field(description="False if there was nothing to do, so this version is not new.")
    halted: list[str] = Field(description="The experiments that the config would run, but that stand halted.")
    standing: list[str] = Field(
        default_factory=list, description="Changes made outside the applied file, which it left alone."
    )
    skipped: list[str] = Field(default_factory=list, description="The file's edits outside the given layers.")


class Pulled(BaseModel):
    version: int
    config: dict[str, JsonValue] = Field(description="What the file should state.")
    stated_version: int | None = Field(description="What its `version` key should be, if it has one.")
    changes: list[str] = Field(description="How that differs from what was sent.")
    unapplied: list[str] = Field(description="The fields in which the file keeps an edit of its own.")
    halted: list[str] = Field(description="The experiments that the config would run, but that stand halted.")


class History(BaseModel):
    versions: list[Revision] = Field(description="Oldest first.")
