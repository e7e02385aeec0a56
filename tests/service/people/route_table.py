"""The table of every route against every role. To rewrite it in docs/routes.md, run

.venv/bin/python -m tests.service.people.route_table
"""

import tempfile
from pathlib import Path

from evenhand_service.api.route_roles import least_roles
from tests.service.api.harness import running_worker
from tests.support.programs import ROOT

PAGE = ROOT / "docs/routes.md"
ROLES = ("nobody", "caller", "viewer", "editor", "admin")
ADMITS = {
    None: set(ROLES),
    "caller": {"caller"},
    "viewer": {"viewer", "editor", "admin"},
    "editor": {"editor", "admin"},
    "admin": {"admin"},
}
"""By a route's least role. It is stated here apart from the source, which the tests hold to it."""
_HEAD = "| Route | No secret | Caller | Viewer | Editor | Admin |\n|---|---|---|---|---|---|\n"


def routes_of(worker):
    """Each route's least role, by method and path."""
    return least_roles(worker.server.config.app)


def page_with(routes):
    def place(route):
        return not route[1].startswith(("/v1/", "/ofrep/")), route[::-1]

    def row(route):
        cells = ("yes" if role in ADMITS[routes[route]] else "–" for role in ROLES)
        return f"| `{' '.join(route)}` | {' | '.join(cells)} |\n"

    rows = map(row, sorted(routes, key=place))
    return PAGE.read_text().partition(_HEAD)[0] + _HEAD + "".join(rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, running_worker(Path(directory), config=None) as running:
        PAGE.write_text(page_with(routes_of(running)))
