"""Metrics that a report tries without their being in the config."""

from collections.abc import Sequence
from textwrap import indent

from evenhand.config.loading import load_config
from evenhand.config.metrics import Metric
from evenhand.config.yaml_reader import Document
from evenhand.errors import ErrorDetail, InvalidConfig, InvalidInput
from evenhand.formatting import show

MAX_TRIED = 5
MAX_BYTES = 8192
EXAMPLE = "search_ctr: {ratio: [click, exposure], where: {surface: search}}"


def parse_tried(texts: Sequence[str]) -> dict[str, Metric]:
    """Each text is as it would stand under the config's `metrics`. Raises `InvalidInput`."""
    if (size := sum(len(text.encode(errors="replace")) for text in texts)) > MAX_BYTES:
        raise InvalidInput(f"The tried metrics come to {size:,} bytes; the limit is {MAX_BYTES:,}.")
    tried: dict[str, Metric] = {}
    for text in filter(str.strip, texts):
        try:
            named = Document(text).root
            if not (isinstance(named, dict) and all(isinstance(each, dict) for each in named.values())):
                raise InvalidInput(f"{show(text)} is not a name and a metric. Write one as in '{EXAMPLE}'.")
            defined = load_config(f"metrics:\n{indent(text, '  ', lambda _: True)}").metrics
        except InvalidConfig as error:
            problems = (str(ErrorDetail(each.path[1:], each.message)) for each in error.details)
            raise InvalidInput(f"The tried metric is not valid. {' '.join(problems)}") from None
        tried |= {name: defined[name] for name in named}
    if len(tried) > MAX_TRIED:
        raise InvalidInput(f"{len(tried)} metrics are tried; the limit is {MAX_TRIED} at a time.")
    return tried
