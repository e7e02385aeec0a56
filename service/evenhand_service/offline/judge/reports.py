"""What a judging run will cost, and what it produced."""

from evenhand_analysis.formatting import count
from evenhand_analysis.offline.verdicts import PositionBias
from evenhand_analysis.report.model import Part


class Plan(Part):
    """Known before the first call."""

    questions: int
    cached: int
    """Questions that need no call: their answer is in the cache, or they repeat another."""
    calls: int
    estimated_tokens: int
    """In those calls' prompts, at four bytes a token."""
    example: str | None
    """The first call's prompt."""
    notes: list[str]

    @property
    def summary(self) -> str:
        return (
            f"{count(self.questions, 'question')}, {self.cached:,} of them cached:"
            f" {count(self.calls, 'call')} to make, with about {self.estimated_tokens:,} prompt tokens."
        )


class JudgeReport(Part):
    """After a dry run, only `plan`, `labelled_by` and `prompt` say anything."""

    plan: Plan
    labelled_by: str
    prompt: str
    """The template."""
    labels: int = 0
    """The grades or verdicts that were written, apart from those copied from existing qrels."""
    missing: int = 0
    """The pairs or inputs that were left without one."""
    with_probabilities: int = 0
    """The answers that are expected values, from token probabilities."""
    tokens_used: int = 0
    """In this run, as the server counted them."""
    position_bias: PositionBias | None = None
    notes: list[str] = []  # noqa: RUF012
