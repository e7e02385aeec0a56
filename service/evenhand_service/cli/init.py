"""`evenhand init` and `evenhand config schema`: a first config, and completion for it in editors."""

import json
from pathlib import Path
from shlex import quote
from typing import Annotated

import typer

from evenhand.errors import InvalidInput
from evenhand_service.cli.output import print_json, say

SCHEMA_FILE = "evenhand.schema.json"


def init(file: Annotated[Path, typer.Argument(help="Where to write it.")] = Path("experiments.yaml")) -> None:
    """Write a commented starter config, and its schema for editors. Never overwrites."""
    from evenhand.config.json_schema import config_schema

    starter = Path(__file__).with_name("starter.yaml").read_text(encoding="utf-8")
    file.parent.mkdir(parents=True, exist_ok=True)
    if not _create(file, f"# yaml-language-server: $schema={SCHEMA_FILE}\n{starter}"):
        raise InvalidInput(f"{file} already exists, and was left as it is. Name another: evenhand init FILE")
    beside = file.with_name(SCHEMA_FILE)
    also = f" and {beside}" if _create(beside, json.dumps(config_schema(), indent=2) + "\n") else ""
    say(f"Wrote {file}{also}. Next:\n")
    say(f"  evenhand serve --config {quote(str(file))}")
    say("""  curl localhost:8000/v1/assign -d '{"unit": "alice"}'""")
    say("  evenhand results personal-ranking")


def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    from evenhand.config.json_schema import config_schema

    print_json(config_schema())


def _create(path: Path, text: str) -> bool:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return False
    return True
