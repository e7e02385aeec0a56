"""`evenhand token` and `evenhand audit`."""

from typing import Annotated, Any, Literal
from urllib.parse import quote

import typer

from evenhand.errors import InvalidInput
from evenhand_analysis.formatting import instant
from evenhand_service.cli.admin_client import Admin, Author, DataDir, Url
from evenhand_service.cli.output import Json, author_of, print_json, print_table, say

_PAGE = 1000

tokens = typer.Typer(no_args_is_help=True, help="Create, list and revoke named tokens.")


@tokens.command()
def create(
    name: Annotated[str, typer.Argument(help="Who or what will use it. The history shows this name.")],
    role: Annotated[Literal["viewer", "editor", "admin", "caller"], typer.Option(help="What it may do.")],
    expires: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Such as 90d.", show_default="never")
    ] = None,
    groups: Annotated[
        list[str] | None,
        typer.Option("--group", metavar="GROUP", help="It owns this group's layers. It may be repeated."),
    ] = None,
    url: Url = None,
    data_dir: DataDir = None,
    author: Author = None,
    as_json: Json = False,
) -> None:
    """Make a token, and print it. It cannot be shown again."""
    asked = {"name": name, "role": role, "expires": expires, "groups": groups or []}
    made = Admin(url, data_dir, author).call("POST", "/v1/tokens", json=asked)
    if as_json:
        print_json(made)
        return
    life = f"expires at {_time(made['expires_ms'])} UTC" if made["expires_ms"] else "never expires"
    use = "as the client's API key" if role == "caller" else "as EVENHAND_TOKEN, or to sign in"
    say(f"{name} has the {role} role, and {life}. Use it {use}. It will not be shown again.", err=True)
    say(made["token"])


@tokens.command("list")
def list_tokens(url: Url = None, data_dir: DataDir = None, as_json: Json = False) -> None:
    """List the tokens, oldest first, including those that have ended."""
    reply = Admin(url, data_dir).call("GET", "/v1/tokens")
    if as_json:
        print_json(reply)
    elif not reply["tokens"]:
        say("There are no named tokens. `evenhand token create` makes one.")
    else:
        rows = [
            [
                *(each["name"], each["role"], each["status"], ", ".join(each["groups"])),
                _time(each["expires_ms"]) if each["expires_ms"] else "never",
                *(_time(each["created_ms"]), each["created_by"]),
            ]
            for each in reply["tokens"]
        ]
        print_table(["Name", "Role", "Status", "Groups", "Expires (UTC)", "Created (UTC)", "By"], rows)


@tokens.command()
def revoke(
    name: Annotated[str, typer.Argument(help="A token's, or that of someone who has signed in.")],
    url: Url = None,
    data_dir: DataDir = None,
    author: Author = None,
    as_json: Json = False,
) -> None:
    """End the token and the dashboard sessions of a name, on every node within a second."""
    if not name.strip("."):
        raise InvalidInput("Give a name, as `evenhand token list` shows it.")
    done = Admin(url, data_dir, author).call("DELETE", f"/v1/tokens/{quote(name, safe='')}")
    sessions = f"{done['sessions']:,} {'session' if done['sessions'] == 1 else 'sessions'}"
    if as_json:
        print_json(done)
    elif done["tokens"]:
        say(f"Revoked {name}" + (f", and ended its {sessions}." if done["sessions"] else "."))
    elif done["sessions"]:
        say(f"Ended {sessions} of {name}. Nothing here stops them from signing in again.")
    else:
        say(f"{name} had already ended.")


def audit(
    topic: Annotated[
        Literal["config", "erasure", "import", "token"] | None, typer.Option(help="Only these entries.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="The most entries to show.")] = 100,
    url: Url = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Show who changed the config, erased, imported, or created or revoked a token. The newest is first."""
    admin, entries, before = Admin(url, data_dir), list[Any](), None
    while len(entries) < limit:
        query = {"topic": topic, "before": before, "limit": min(_PAGE, limit - len(entries))}
        page = admin.call("GET", "/v1/audit", params={key: each for key, each in query.items() if each})
        entries += page["entries"]
        if (before := page["next"]) is None:
            break
    if as_json:
        print_json({"entries": entries, "next": before})
        return
    rows = [
        [_time(each["time_ms"]), author_of(each), each["topic"], each["action"], _what(each)]
        for each in entries
    ]
    print_table(["Time (UTC)", "Who", "Topic", "Action", "What"], rows)
    if before:
        say("There are older entries. Raise --limit to see them.", err=True)


def _what(entry: dict[str, Any]) -> str:
    return ": ".join(filter(None, [entry["version"] and f"version {entry['version']}", entry["detail"]]))


def _time(time_ms: int) -> str:
    return f"{instant(time_ms):%Y-%m-%d %H:%M:%S}"
