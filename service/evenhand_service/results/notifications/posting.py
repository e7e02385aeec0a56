"""Posts one notification, signed as Standard Webhooks specifies."""

import base64
import hmac

import httpx
import orjson
from pydantic import SecretStr

from evenhand.errors import Unavailable
from evenhand_service.results.notifications.messages import Notification
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.subscribers import signing_key

_TIMEOUT_S = 5


class Rejected(Unavailable):
    """The receiver works, but does not take this body."""


def post(url: SecretStr, secret: SecretStr | None, notification: Notification) -> None:
    """Raises `Unavailable`, whose message holds neither the URL nor anything that the receiver said."""
    body, timestamp = orjson.dumps(notification.body), str(now_ms() // 1000)
    headers = {
        "content-type": "application/json",
        "webhook-id": notification.id,
        "webhook-timestamp": timestamp,
    }
    if secret:
        signed = hmac.digest(signing_key(secret), f"{notification.id}.{timestamp}.".encode() + body, "sha256")
        headers["webhook-signature"] = f"v1,{base64.b64encode(signed).decode()}"
    try:
        # As a stream, so that the reply's body is never read.
        with httpx.stream(
            "POST", url.get_secret_value(), content=body, headers=headers, timeout=_TIMEOUT_S
        ) as reply:
            status = reply.status_code
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise Unavailable(type(error).__name__) from None
    if not 200 <= status < 300:
        raise (Rejected if status in (400, 413, 422) else Unavailable)(f"it answered {status}")
