"""Putting questions to a judge: each at most once, a few at a time, with retries."""

import hashlib
import json
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from pathlib import Path

from evenhand.errors import InvalidInput, Unavailable
from evenhand.formatting import printable
from evenhand_analysis.formatting import count
from evenhand_service.offline import Progress
from evenhand_service.offline.judge.answers import Answer, Reply, Response, Scale
from evenhand_service.offline.judge.cache import Cache
from evenhand_service.offline.judge.prompts import Prompt, Template, Texts
from evenhand_service.offline.judge.reports import JudgeReport, Plan
from evenhand_service.offline.trec import File

CACHE_NAME = "judge-cache.sqlite"
MAX_CONCURRENCY = 256
LONGEST_WAIT_S = 600
FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 1.0, 60.0
_IN_A_ROW = 10
"""After this many failed calls in a row, or unreadable replies with none that was readable, the run stops."""
_RESUME = "The answers so far are cached, so the same command resumes."


class CallFailed(Exception):
    """This question cannot be answered, though others may be. Its label is missing."""


class RetryLater(CallFailed):
    """The call may succeed if repeated. `after_s` pauses every call for that long.

    If the retries run out, `fatal` stops the run, since no other question would fare better.
    """

    def __init__(self, reason: str, after_s: float | None = None, *, fatal: bool = False) -> None:
        super().__init__(reason)
        self.after_s, self.fatal = after_s, fatal


@dataclass(frozen=True)
class Judge:
    """`ask` takes a prompt and returns the reply's text, each answer's probability, a number or None.

    `model` names it in the output and in the cache, so change the name whenever its answers would change.
    A `ChatEndpoint` gives its own.
    With a `concurrency` over 1, `ask` is called from that many threads.
    """

    ask: Callable[[Prompt], Response]
    model: str = ""
    _: KW_ONLY
    prompt: str | None = None
    """A template, in place of ours."""
    max_characters: int = 4000
    """Each query, document or answer is cut to this length."""
    concurrency: int = 1
    retries: int = 5
    cache: File | None = None
    """By default, judge-cache.sqlite beside the output."""
    retry_unreadable: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", self.model or str(getattr(self.ask, "model_name", "")))
        if not self.model.strip() or printable(self.model) != self.model:
            raise InvalidInput("--model is empty, or holds a control character. Give the model's name.")
        for option, value, lowest, highest in (
            ("--max-characters", self.max_characters, 1, 1_000_000),
            ("--concurrency", self.concurrency, 1, MAX_CONCURRENCY),
            ("--retries", self.retries, 0, 100),
        ):
            if not lowest <= value <= highest:
                raise InvalidInput(f"{option} is {value}. Give {lowest} to {highest:,}.")


class Session:
    """One run's questions. Making it reads the cache, and calls nobody."""

    def __init__(
        self, judge: Judge, template: Template, scale: Scale, questions: Sequence[Texts], output: Path
    ) -> None:
        self._judge, self._template, self._scale = judge, template, scale
        self._cache_path = Path(judge.cache or output.with_name(CACHE_NAME))
        if self._cache_path.resolve() == output.resolve():
            raise InvalidInput(f"{output} is both the output and the cache. Give two files.")
        # An endpoint's request parameters change its answers, and its address does not.
        parameters: Mapping[str, object] = getattr(judge.ask, "parameters", {})
        identity = json.dumps([judge.model, parameters, scale.values], sort_keys=True).encode()
        self._keys: list[bytes] = []
        self._answers: dict[bytes, Answer] = {}
        self._to_ask: dict[bytes, Texts] = {}
        self._failed: set[bytes] = set()
        self._prompt_bytes = self._tokens_used = 0
        with closing(Cache(self._cache_path, create=False)) as cache:
            for texts in questions:
                prompt = template.fill(texts).encode()
                self._keys.append(key := hashlib.sha256(identity + b"\0" + prompt).digest())
                if key in self._answers or key in self._to_ask:
                    continue
                answer, failed = cache.get(key) or (None, False)
                if failed:
                    self._failed.add(key)
                if answer is None or failed or (judge.retry_unreadable and answer.stated is None):
                    self._to_ask[key] = texts
                    self._prompt_bytes += len(prompt)
                else:
                    self._answers[key] = answer

    @property
    def source(self) -> str:
        whose = "default" if self._judge.prompt is None else "custom"
        return f"model {self._judge.model}, {whose} prompt {self._template.digest}"

    def plan(self, notes: list[str]) -> JudgeReport:
        questions, calls = len(self._keys), len(self._to_ask)
        plan = Plan(
            questions=questions,
            cached=questions - calls,
            calls=calls,
            estimated_tokens=round(self._prompt_bytes / 4),
            example=next(map(self._template.fill, self._to_ask.values()), None),
            notes=notes,
        )
        return JudgeReport(
            plan=plan, labelled_by=f"model-labelled: {self.source}", prompt=self._template.text
        )

    def answers(self, progress: Progress) -> list[Answer]:
        """An answer for each question, in order. It raises if none can be read."""
        readable = any(answer.stated is not None for answer in self._answers.values())
        failures = unreadable = 0
        total = len(self._to_ask)
        with closing(_Calls(self._judge, self._template, self._scale, self._cache_path)) as calls:
            progress(f"Judging: 0 of {total:,}", 0)
            for done, (key, answer, failed, tokens) in enumerate(calls.make(self._to_ask, progress), 1):
                self._answers[key] = answer
                self._tokens_used += tokens
                readable |= answer.stated is not None
                # One that failed in an earlier run does not count, or a few bad documents would block it.
                failures = failures + (key not in self._failed) if failed else 0
                unreadable += not failed and answer.stated is None
                (self._failed.add if failed else self._failed.discard)(key)
                if failures >= _IN_A_ROW:
                    raise Unavailable(f"{failures} calls in a row failed: {answer.problem} {_RESUME}")
                if unreadable >= _IN_A_ROW and not readable:
                    break
                progress(f"Judging: {done:,} of {total:,}", done / total)
        if self._keys and not readable:
            error = Unavailable if self._failed >= self._answers.keys() else InvalidInput
            raise error(f"The judge gave no usable answer. {' '.join(self._problems())}")
        return [self._answers[key] for key in self._keys]

    def outcome(self) -> dict[str, object]:
        """The report's fields that every kind of judging shares."""
        answers = [self._answers[key] for key in self._keys]
        expected = sum(answer.expected is not None for answer in answers)
        notes = list(self._problems())
        if whole := sum(answer.stated is not None for answer in answers) - expected:
            notes.append(f"{count(whole, 'answer')} came without token probabilities, and so tie more often.")
        return {"with_probabilities": expected, "tokens_used": self._tokens_used, "notes": notes}

    def _problems(self) -> Iterator[str]:
        problems = {key: answer.problem for key, answer in self._answers.items() if answer.stated is None}
        if failed := [problem for key, problem in problems.items() if key in self._failed]:
            yield f"{count(len(failed), 'call')} failed, which the next run repeats. The first: {failed[0]}"
        if unreadable := [problem for key, problem in problems.items() if key not in self._failed]:
            example = next((f", such as {each}" for each in unreadable if each), " in an earlier run")
            yield (
                f"{count(len(unreadable), 'answer')} could not be read{example}. The prompt"
                f" must ask for one of {', '.join(self._scale.values)}, on a line of its own."
                " --retry-unreadable asks again."
            )


_Result = tuple[bytes, Answer, bool, int]
"""A key, its answer, whether the call failed, and the tokens that it used."""


class _Calls:
    """Closing it waits for the calls under way, so that their answers reach the cache."""

    def __init__(self, judge: Judge, template: Template, scale: Scale, cache: Path) -> None:
        self._judge, self._template, self._scale = judge, template, scale
        self._cache = Cache(cache, create=True)
        self._threads = ThreadPoolExecutor(judge.concurrency, "judge")
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._paused_until = 0.0
        self._retrying: str | None = None

    def make(self, questions: Mapping[bytes, Texts], progress: Progress) -> Iterator[_Result]:
        waiting = iter(questions.items())
        running: set[Future[_Result]] = set()
        while True:
            free = self._judge.concurrency - len(running)
            running |= {self._threads.submit(self._answer, *each) for each in islice(waiting, free)}
            if not running:
                return
            finished, running = wait(running, 1, FIRST_COMPLETED)
            yield from (future.result() for future in finished)
            if finished:
                self._retrying = None
            elif reason := self._retrying:
                progress(f"Retrying: {reason}", None)

    def close(self) -> None:
        self._stopping.set()
        self._threads.shutdown()
        self._cache.close()

    def _answer(self, key: bytes, texts: Texts) -> _Result:
        try:
            response = self._call(self._template.fill(texts))
        except CallFailed as error:
            answer, failed, tokens = Answer(problem=str(error)), True, 0
        else:
            answer, failed = self._scale.read(response), False
            tokens = response.tokens_used if isinstance(response, Reply) else 0
        self._cache.put(key, answer, failed)
        return key, answer, failed, tokens

    def _call(self, prompt: Prompt) -> Response:
        attempt, retry_at = 0, 0.0
        while True:
            while (wait_s := max(retry_at, self._paused_until) - time.monotonic()) > 0:
                if self._stopping.wait(wait_s):
                    raise Unavailable("The run was stopped.")
            try:
                return self._judge.ask(prompt)
            except RetryLater as error:
                self._pause(error)
                if attempt == self._judge.retries:
                    if error.fatal:
                        raise Unavailable(f"{error} {_RESUME}") from None
                    raise
            backoff_s = min(FIRST_BACKOFF_S * 2**attempt, _LONGEST_BACKOFF_S)
            attempt, retry_at = attempt + 1, time.monotonic() + backoff_s * random.uniform(0.5, 1)

    def _pause(self, error: RetryLater) -> None:
        after_s = error.after_s or 0
        if after_s > LONGEST_WAIT_S:
            raise Unavailable(f"{error} It asks for a wait of {after_s:,.0f} s. {_RESUME}") from None
        with self._lock:
            self._paused_until = max(self._paused_until, time.monotonic() + after_s)
            self._retrying = str(error)
