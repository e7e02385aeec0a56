"""Parses YAML 1.2 or JSON into plain values, keeping each value's line number for error messages.

libyaml only parses here: PyYAML's loaders drop duplicate keys silently, and read dates and `NO` by the
rules of YAML 1.1. (ruamel.yaml's pure parser is slow, and its C parser refuses `{model: s3://a}`.)
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import orjson
from yaml import CBaseLoader, MarkedYAMLError, events, parse
from yaml.reader import ReaderError

from evenhand.errors import MAX_DETAILS, ErrorDetail, FieldPath, InvalidConfig
from evenhand.formatting import show

Kind = Literal["map", "list", "end", "alias", "text", "bare"]

_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*+"|[\[\]{}\n]|[^\s,:\[\]{}]+')
_JSON_KINDS: dict[str, Kind] = {"{": "map", "[": "list", "}": "end", "]": "end"}


class Token(NamedTuple):
    kind: Kind  # "bare" is an unquoted scalar, whose type its spelling decides
    line: int
    text: str = ""
    anchor: str | None = None


def tokens(text: str) -> Iterator[Token]:
    # The YAML parser reads most JSON, but not the surrogate pairs in which JSON escapes an emoji.
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return _yaml(text)
    return _json(text)


def _json(text: str) -> Iterator[Token]:
    """Tokenizes text that is known to be valid JSON, so commas and colons can be skipped."""
    line = 1
    for match in _JSON_TOKEN.finditer(text):
        if (token := match[0]) == "\n":
            line += 1
        elif token[0] == '"':
            yield Token("text", line, orjson.loads(token))
        else:
            yield Token(_JSON_KINDS.get(token, "bare"), line, token)


def _yaml(text: str) -> Iterator[Token]:
    data = text.encode(errors="surrogatepass")
    try:
        for event in parse(data, CBaseLoader):
            line = event.start_mark.line + 1 if event.start_mark else 1
            if tag := getattr(event, "tag", None):
                raise InvalidConfig.of(
                    f"the tag {show(tag)} is not supported. Remove it, and quote text.", line
                )
            if isinstance(event, events.ScalarEvent):
                yield Token("text" if event.style else "bare", line, event.value, event.anchor)
            elif isinstance(event, events.CollectionStartEvent):
                yield Token(
                    "map" if isinstance(event, events.MappingStartEvent) else "list", line, "", event.anchor
                )
            elif isinstance(event, events.CollectionEndEvent):
                yield Token("end", line)
            elif isinstance(event, events.AliasEvent):
                yield Token("alias", line, event.anchor or "")
    except MarkedYAMLError as error:
        at, context = error.problem_mark, error.context_mark
        column = f" at column {at.column + 1}" if at else ""
        start = f" {error.context} from line {context.line + 1}" if context else ""
        advice = "Check brackets, quotes and indentation, which takes spaces and no tabs."
        if (pasted := data.find("\N{NO-BREAK SPACE}".encode())) >= 0:
            line = data.count(b"\n", 0, pasted) + 1
            advice += f" Line {line} has a no-break space, which does not count as a space."
        raise InvalidConfig.of(
            f"this is not YAML or JSON: {error.problem}{column}{start}. {advice}",
            at.line + 1 if at else None,
        ) from None
    except ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise InvalidConfig.of(
            f"{error.reason}. Remove the character, or save the file as UTF-8.", line
        ) from None


MAX_CONFIG_BYTES = 4 * 2**20
MAX_VALUES = 250_000
MAX_DEPTH = 32
MAX_PARENT_KEY_LENGTH = 256
"""The limit exists because validation copies a key into the path of every error beneath it."""

# YAML 1.2's core schema, of which JSON's literals are a part. Everything else is text.
_WORDS = {
    spelling: value
    for word, value in {"": None, "~": None, "null": None, "true": True, "false": False}.items()
    for spelling in (word, word.title(), word.upper())
}
NUMBER = re.compile(
    r"(?:(?P<decimal>[-+]?[0-9]+)|(?P<based>0o[0-7]+|0x[0-9a-fA-F]+)"
    r"|(?P<float>[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?)"
    r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))\Z"
)


def check_size(data: bytes) -> None:
    if len(data) > MAX_CONFIG_BYTES:
        raise InvalidConfig.of(
            f"the config is over {MAX_CONFIG_BYTES >> 20} MiB. Delete stopped experiments."
        )


class Document:
    """A parsed file. Keys are always text, as written: an override for unit 007 is for "007"."""

    def __init__(self, text: str) -> None:
        check_size(text.encode(errors="surrogatepass"))
        self.errors: list[ErrorDetail] = []
        # Maps (container id, key) to the container, which keeps its id in use, the line and the token.
        self._sources: dict[tuple[int, str | int], tuple[object, int, Token]] = {}
        self._anchors: dict[str, tuple[object, int, int, int]] = {}
        self._values = self._characters = self._deepest = 0
        self._tokens = tokens(text.removeprefix("\ufeff"))
        first = next(self._tokens, None)
        self.root: Any = first and self._value(first, ())
        if extra := next(self._tokens, None):
            raise InvalidConfig.of("a second document starts here. Keep one config in a file.", extra.line)

    def line(self, path: FieldPath) -> int | None:
        """The line of the value at `path`, or else of its closest existing parent."""
        lines = [line for _, line, _ in self._follow(path)]
        return lines[-1] if lines else None

    def locate(self, detail: ErrorDetail) -> ErrorDetail:
        return replace(detail, line=detail.line or self.line(detail.path))

    def take_as_text(self, path: FieldPath) -> bool:
        """Turns an unquoted number or boolean back into its spelling. False if there is none there."""
        steps = list(self._follow(path))
        if not path or len(steps) < len(path):
            return False
        container, _, token = steps[-1]
        if token.kind != "bare" or container[path[-1]] is None:
            return False
        container[path[-1]] = token.text
        return True

    def _follow(self, path: FieldPath) -> Iterator[tuple[Any, int, Token]]:
        value = self.root
        for key in path:
            if (source := self._sources.get((id(value), key))) is None:
                return
            yield source
            value = value.get(key) if isinstance(value, dict) else value[key]

    def _value(self, token: Token, path: FieldPath) -> object:
        if token.kind == "alias":
            return self._alias(token, path)
        if token.anchor is None:
            return self._build(token, path)
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = 0
        value = self._build(token, path)
        size = self._values - values, self._characters - characters, self._deepest - len(path)
        self._anchors[token.anchor] = (value, *size)
        self._deepest = max(deepest, self._deepest)
        return value

    def _alias(self, token: Token, path: FieldPath) -> object:
        if token.text not in self._anchors:
            raise InvalidConfig.of(
                f"the alias {show(token.text)} has no complete anchor above it. Add one.", token.line
            )
        value, values, characters, depth = self._anchors[token.text]
        # An alias counts at its expanded size, which stops a "billion laughs" file.
        self._check_limits(token, values, characters, len(path) + depth)
        return value

    def _check_limits(self, token: Token, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        if depth > self._deepest:
            self._deepest = depth
            if depth > MAX_DEPTH:
                raise InvalidConfig.of(f"values nest more than {MAX_DEPTH} deep. Flatten them.", token.line)
        if self._values > MAX_VALUES or self._characters > MAX_CONFIG_BYTES:
            raise InvalidConfig.of(
                f"with its aliases expanded, the config passes {MAX_VALUES:,} values or "
                f"{MAX_CONFIG_BYTES >> 20} MiB here. Make it smaller.",
                token.line,
            )

    def _build(self, token: Token, path: FieldPath) -> object:
        self._check_limits(token, 1, len(token.text), len(path))
        if token.kind == "map":
            return self._map(path)
        if token.kind == "list":
            return self._list(path)
        return self._bare(token, path) if token.kind == "bare" else token.text

    def _list(self, path: FieldPath) -> list[object]:
        items: list[object] = []
        while (token := next(self._tokens)).kind != "end":
            self._sources[id(items), len(items)] = items, token.line, token
            items.append(self._value(token, (*path, len(items))))
        return items

    def _map(self, path: FieldPath) -> dict[str, object]:
        items: dict[str, object] = {}
        while (key := next(self._tokens)).kind != "end":
            if key.kind not in ("text", "bare"):
                raise InvalidConfig.of(
                    "a key must be text, not a list, a map or an alias. Write it out.", key.line
                )
            self._check_limits(key, 0, len(key.text), 0)
            token = next(self._tokens)
            value = self._value(token, (*path, key.text))
            if len(key.text) > MAX_PARENT_KEY_LENGTH and isinstance(value, dict | list):
                limit = f"the key of a map or list may have {MAX_PARENT_KEY_LENGTH} characters"
                raise InvalidConfig.of(f"{show(key.text)} is too long: {limit}. Shorten it.", key.line)
            if key.text in items:
                first = self._sources[id(items), key.text][1]
                message = f"{show(key.text)} was already given on line {first}. Keep one of them."
                self._add_error(ErrorDetail((*path, key.text), message, key.line))
            else:
                items[key.text] = value
                self._sources[id(items), key.text] = items, key.line, token
        if "<<" in items:
            base = self._sources[id(items), "<<"][2]
            if base.kind in ("alias", "list") or base.anchor:
                self._merge(items)
        return items

    def _merge(self, items: dict[str, object]) -> None:
        """`<<: *base`: the map's own keys win, then those of the earlier bases."""
        bases = items.pop("<<")
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                line = self._sources[id(items), "<<"][1]
                raise InvalidConfig.of(f"`<<` cannot merge {show(base)}. Give it the alias of a map.", line)
            for key, value in base.items():
                if key not in items:
                    items[key] = value
                    self._sources[id(items), key] = items, *self._sources[id(base), key][1:]

    def _bare(self, token: Token, path: FieldPath) -> object:
        text = token.text
        if text in _WORDS:
            return _WORDS[text]
        if not (match := NUMBER.match(text)):
            return text
        if match.lastgroup == "float":
            if math.isfinite(number := float(text)):
                return number
        elif match.lastgroup and len(text) < 64:
            whole = int(text, 10 if match.lastgroup == "decimal" else 0)
            if -(2**63) <= whole < 2**64:
                return whole
        message = f"{show(text)} is not a finite 64-bit number. Use one, or quote it to mean text."
        self._add_error(ErrorDetail(path, message, token.line))
        return text

    def _add_error(self, detail: ErrorDetail) -> None:
        if len(self.errors) < MAX_DETAILS:
            self.errors.append(detail)
