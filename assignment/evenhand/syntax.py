"""YAML 1.2 and JSON text as one stream of tokens, each with its line.

libyaml only parses here: PyYAML's loaders drop duplicate keys silently, and read dates and `NO` by the
rules of YAML 1.1. (ruamel.yaml's pure parser is slow, and its C parser refuses `{model: s3://a}`.)
"""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import orjson
from yaml import CBaseLoader, MarkedYAMLError, events, parse
from yaml.reader import ReaderError

from evenhand.problems import ConfigError, Problem, show

Kind = Literal["map", "list", "end", "alias", "text", "bare"]

_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*+"|[\[\]{}\n]|[^\s,:\[\]{}]+')
_JSON_KINDS: dict[str, Kind] = {"{": "map", "[": "list", "}": "end", "]": "end"}


class Token(NamedTuple):
    kind: Kind  # "bare" is an unquoted scalar, whose type its spelling decides
    line: int
    text: str = ""
    anchor: str | None = None


def refusal(message: str, line: int | None = None) -> ConfigError:
    return ConfigError([Problem((), message, line)])


def tokens(text: str) -> Iterator[Token]:
    # The YAML parser reads most JSON, but not the surrogate pairs in which JSON escapes an emoji.
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return _yaml(text)
    return _json(text)


def _json(text: str) -> Iterator[Token]:
    """The text is known to be JSON, so commas and colons say nothing."""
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
                raise refusal(f"the tag {show(tag)} is not supported. Remove it, and quote text.", line)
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
        raise refusal(
            f"this is not YAML or JSON: {error.problem}{column}{start}. "
            "Check brackets, quotes and indentation, which takes spaces and no tabs.",
            at.line + 1 if at else None,
        ) from None
    except ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise refusal(f"{error.reason}. Remove the character, or save the file as UTF-8.", line) from None
