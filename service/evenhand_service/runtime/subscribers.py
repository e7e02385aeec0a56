"""The subscribers that `EVENHAND_WEBHOOKS` lists. No message repeats a value, since any may be secret."""

import base64
from collections import Counter
from typing import Annotated, Literal, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr, TypeAdapter, ValidationError

from evenhand.config.fields import Model, Name
from evenhand.errors import InvalidConfig

Kind = Literal["verdict", "health", "start", "ramp", "pause", "halt", "ship"]
_MIN_KEY_BYTES = 24
_EXPECTED = {
    "name": "a name of letters, digits, `_`, `.` and `-`",
    "url": "a url such as https://HOST/PATH",
    "kinds": f"kinds, a list of some of {', '.join(get_args(Kind))}",
    "secret": f"a secret of whsec_ and at least {_MIN_KEY_BYTES} bytes in base64",
}


def signing_key(secret: SecretStr) -> bytes:
    try:
        key = base64.b64decode(secret.get_secret_value().removeprefix("whsec_"), validate=True)
    except ValueError:
        key = b""
    if len(key) < _MIN_KEY_BYTES:
        raise ValueError(f"expected {_EXPECTED['secret']}")
    return key


def _secret(secret: SecretStr) -> SecretStr:
    signing_key(secret)
    return secret


def _url(url: SecretStr) -> SecretStr:
    parts = urlsplit(url.get_secret_value())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("not a URL")
    return url


SigningSecret = Annotated[SecretStr, AfterValidator(_secret)]


class Subscriber(Model):
    name: Name
    url: Annotated[SecretStr, AfterValidator(_url)]
    kinds: Annotated[frozenset[Kind], Field(min_length=1)]
    secret: SigningSecret | None = None


def parse_subscribers(text: str) -> list[Subscriber]:
    """Reads a list in YAML or JSON. Raises `ValueError`."""
    from evenhand.config.yaml_reader import Document

    try:
        document = Document(text)
        if document.errors:
            raise InvalidConfig(document.errors)
        subscribers = TypeAdapter(list[Subscriber]).validate_python(document.root)
    except InvalidConfig as error:
        raise ValueError(f"expected YAML or JSON, but line {error.details[0].line} is not valid") from None
    except ValidationError as error:
        place = error.errors()[0]["loc"]
        if len(place) < 2 or place[1] not in _EXPECTED:
            raise ValueError("expected a list of maps, with only name, url, kinds and secret") from None
        raise ValueError(f"subscriber {int(place[0]) + 1} needs {_EXPECTED[str(place[1])]}") from None
    for name, count in Counter(each.name for each in subscribers).items():
        if count > 1:
            raise ValueError(f"{count} subscribers are named {name}. Rename one")
    return subscribers
