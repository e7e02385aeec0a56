"""Renders the Jinja templates. Every value is escaped, and an undefined name is an error."""

import json
from base64 import b64encode
from functools import partial
from hashlib import sha256
from importlib.metadata import version
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

from evenhand.formatting import exact_percent
from evenhand_analysis import formatting
from evenhand_analysis.render import bandit_labels, labels
from evenhand_service.dashboard import chart_data

_ENVIRONMENT = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_ENVIRONMENT.globals |= {
    "labels": labels,
    "bandit_labels": bandit_labels,
    "formatting": formatting,
    "chart_data": chart_data,
    "release": version("evenhand"),
}
_ENVIRONMENT.filters |= {
    "thousands": "{:,}".format,
    "share": exact_percent,
    "json": partial(json.dumps, ensure_ascii=False),
    "sentence": lambda text: text.capitalize().replace("A/b", "A/B"),
    "spaced": lambda name: name.replace("_", " "),
}
_ENVIRONMENT.tests["needing_attention"] = lambda check: check.status in ("warn", "fail") or bool(check.delays)


def render(template: str, **context: object) -> str:
    return _ENVIRONMENT.get_template(f"{template}.html").render(context)


def standalone(template: str, **context: object) -> str:
    """One file that holds its own styles, runs no script and fetches nothing."""
    styles = (files(__package__) / "static" / "dashboard.css").read_text("utf-8")
    digest = b64encode(sha256(styles.encode()).digest()).decode()
    return render(template, **context, standalone={"styles": styles, "digest": digest})
