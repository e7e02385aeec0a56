"""Reading a judge's reply as a value on a scale. A reply that is in any doubt has no value."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, permutations
from typing import NamedTuple, Self, SupportsFloat

from evenhand.errors import InvalidInput
from evenhand.formatting import clip, show

_MARKS = "\"'`*#_[](){}.,:;!▁Ġ \t\r\n"
_NOISE = r"""[\s"'`*#_\[\](){}]*"""
_LABEL = (
    r"(?:(?:so|therefore|thus|the|my|final|overall|relevance|relevancy)[_ ])*"
    r"(?:grade|score|answer|relevance|verdict|rating|winner|label|choice)"
)
_END_OF_TURN = re.compile(rb"(?:\s|<[^<>]*>|\[[A-Za-z_|~]+\])*")
_LONGEST_LINE = 2000
_MAX_GRADE = 100


class Token(NamedTuple):
    text: bytes
    """In UTF-8, since a token can hold part of a character."""
    alternatives: Sequence[tuple[str, float]]
    """The likeliest tokens at this position, with their probabilities."""


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: Sequence[Token] = ()
    tokens_used: int = 0
    """As the server counted them, in the prompt and the reply together."""
    cut_off: bool = False
    """The reply reached the limit on its tokens."""


Response = Reply | str | Mapping[str, float] | SupportsFloat | None
"""What a judge returns: a reply, its text, each answer's probability, or the value itself."""


class Answer(NamedTuple):
    stated: float | None = None
    expected: float | None = None
    """The mean under the judge's token probabilities, if it gave them."""
    problem: str = ""
    """Why nothing is `stated`."""

    @property
    def finest(self) -> float | None:
        return self.stated if self.expected is None else self.expected


class Scale:
    """The answers that a prompt allows, and the value of each. Their case does not matter."""

    def __init__(self, values: Mapping[str, float]) -> None:
        self.values = {answer.lower(): value for answer, value in values.items()}
        self.lowest, self.highest = min(values.values()), max(values.values())
        answers = "|".join(map(re.escape, self.values))
        label = rf"{_LABEL}(?: is|{_NOISE}[:=]){_NOISE}"
        start = rf"{_NOISE}(?P<label>{label})?(?P<name>response )?(?P<answer>{answers})"
        alone = rf"(?: ?/ ?{self.highest:g})?[\s\"'`*_\])}}.,!]*$"
        explained = r"[\"'*\])]*(?:[,:] | [-–—=] | \()[^\W\d]\D*$"
        self._line = re.compile(rf"{start}(?:{alone}|(?P<explained>{explained}))", re.IGNORECASE)
        # A single letter is an answer only as a capital, since "a" is also a word.
        words = (f"(?-i:{each.upper()})" if len(each) == 1 else re.escape(each) for each in self.values)
        self._mention = re.compile(rf"\b(?:{'|'.join(words)})\b", re.IGNORECASE)
        # On a scale to 10, the token 1 may begin either of two answers.
        self._first_token_decides = not any(a.startswith(b) for a, b in permutations(self.values, 2))

    @classmethod
    def of_grades(cls, grades: Sequence[str]) -> Self:
        """Whole numbers are their own grades. Words count from 0, in the order given."""
        names = [str(grade).strip().lower() for grade in grades]
        names = [str(int(name)) if name.isdecimal() else name for name in names]
        if not 2 <= len(set(names)) == len(names) or not all(re.fullmatch(r"\w[\w -]*", n) for n in names):
            raise InvalidInput(
                f"--grades is {show(','.join(names))}. Give two or more different answers, from the worst to"
                " the best, such as 0,1,2,3 or no,yes."
            )
        numbers = all(name.isdecimal() for name in names)
        scale = cls({name: float(name if numbers else index) for index, name in enumerate(names)})
        if scale.highest > _MAX_GRADE:
            raise InvalidInput(f"--grades reaches {scale.highest:g}. Give grades up to {_MAX_GRADE}.")
        return scale

    def read(self, response: Response) -> Answer:
        if isinstance(response, str):
            response = Reply(response)
        if isinstance(response, Reply):
            return self._read_reply(response)
        if isinstance(response, Mapping):
            return self._read_probabilities({str(token): float(p) for token, p in response.items()})
        if response is None:
            return Answer(problem="nothing")
        if not self.lowest <= (value := float(response)) <= self.highest:
            return Answer(problem=f"{value:g}")
        nearest = min(self.values.values(), key=lambda each: abs(each - value))
        return Answer(nearest, None if isinstance(response, int) else value)

    def _read_probabilities(self, probabilities: dict[str, float]) -> Answer:
        likeliest = max(probabilities, key=probabilities.__getitem__, default="")
        stated = self.values.get(likeliest.strip(_MARKS).lower())
        if stated is None or (expected := self._expected(list(probabilities.items()))) is None:
            return Answer(problem=show(probabilities))
        return Answer(stated, expected)

    def _read_reply(self, reply: Reply) -> Answer:
        # What was cut off might have given another answer, as when a model repeats the scale from its start.
        if reply.cut_off and reply.text.partition("\n")[0].strip(_MARKS).lower() not in self.values:
            return Answer(problem=f"{show(clip(reply.text))}, which was cut off at max_tokens")
        if (found := self._find(reply.text)) is None:
            return Answer(problem=show(clip(reply.text)))
        answer, before = found
        # The tokens may also hold reasoning before the text, and end-of-turn tokens after it. If other words
        # follow, they are the reasoning's alone, and a grade among them is not the answer.
        generated, text = b"".join(token.text for token in reply.tokens), reply.text.encode()
        start = generated.rfind(text)
        if (
            start < 0
            or not _END_OF_TURN.fullmatch(generated, start + len(text))
            or not self._first_token_decides
        ):
            return Answer(self.values[answer])
        offset = start + len(reply.text[:before].encode())
        ends = accumulate(len(token.text) for token in reply.tokens)
        token = next(token for token, end in zip(reply.tokens, ends, strict=True) if end > offset)
        if self._begun_by(token.text.decode(errors="replace")) != answer:
            return Answer(self.values[answer])
        return Answer(self.values[answer], self._expected(token.alternatives))

    def _find(self, text: str) -> tuple[str, int] | None:
        """The answer and its place, if some line states one and no line states another.

        An unlabelled line such as "0 = Unrelated" or "Response A" may only quote the scale or head a
        paragraph, so it counts only if the reply mentions no other answer.
        """
        thinking, end, visible = text.rpartition("</think>")
        if "<think>" in visible:
            return None
        places: dict[str, int] = {}
        offset, plain = len(thinking + end), False
        for line in visible.splitlines(keepends=True):
            if len(line) <= _LONGEST_LINE and (found := self._line.match(line)):
                places.setdefault(found["answer"].lower(), offset + found.start("answer"))
                plain |= bool(found["label"]) or not (found["name"] or found["explained"])
            offset += len(line)
        if not plain and {each.lower() for each in self._mention.findall(visible)} - places.keys():
            return None
        return (
            next(iter(places.items())) if len(places) == 1 and places.keys() <= self.values.keys() else None
        )

    def _begun_by(self, token: str) -> str | None:
        word = token.strip(_MARKS).lower()
        begun = [word] if word in self.values else [each for each in self.values if each.startswith(word)]
        return begun[0] if len(begun) == 1 else None

    def _expected(self, alternatives: Sequence[tuple[str, float]]) -> float | None:
        """Tokens that begin no answer are left out, and the rest are scaled to sum to 1."""
        weighted = [
            (self.values[answer], p) for token, p in alternatives if (answer := self._begun_by(token))
        ]
        total = sum(p for _, p in weighted)
        if not 0 < total < math.inf or any(p < 0 for _, p in weighted):
            return None
        return sum(value * p for value, p in weighted) / total
