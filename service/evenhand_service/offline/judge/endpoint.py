"""A judge behind the OpenAI-compatible chat completions protocol."""

import math
import os
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, Self

import httpx
import orjson

from evenhand.errors import InvalidInput, Unavailable
from evenhand.formatting import printable
from evenhand_service.offline.judge.answers import Reply, Token
from evenhand_service.offline.judge.asking import MAX_CONCURRENCY, CallFailed, RetryLater

API_KEY = "EVENHAND_JUDGE_API_KEY"
MAX_REPLY_BYTES = 32 << 20
_DEFAULTS = {"temperature": 0, "max_tokens": 512}
_TOP_LOGPROBS = (20, 5, 0)
"""The protocol allows 20. Some servers refuse more than 5, and some models refuse any."""
_RESERVED = ("model", "messages", "stream", "n", "logprobs", "top_logprobs")
_QUOTED_CHARACTERS = 300


class ChatEndpoint:
    """Takes a prompt, and returns the model's reply. Use it in a `with` block, from any number of threads.

    `url` is the API's base, such as http://127.0.0.1:8080/v1. `parameters` go into each request, and None
    removes one of ours. The key is read from EVENHAND_JUDGE_API_KEY. Prompts go only to `url`, through
    `proxy` if one is given: redirects are not followed, and the environment's proxies are not used.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        parameters: Mapping[str, object] | None = None,
        timeout_s: float = 120,
        proxy: str | None = None,
    ) -> None:
        base = _http_url(url, "--endpoint")
        if base.userinfo:
            raise InvalidInput(f"--endpoint holds a user name or a password. Put the key in {API_KEY}.")
        path = base.path.rstrip("/").removesuffix("/chat/completions")
        self._url, self.model_name = base.copy_with(path=f"{path}/chat/completions"), model
        self._shown = str(self._url.copy_with(query=None, fragment=None))
        given = (parameters or {}).items()
        if reserved := [k for k, v in given if k in _RESERVED and (k, v) != ("logprobs", None)]:
            raise InvalidInput(f"--param cannot set {reserved[0]}, which Evenhand sets.")
        self.parameters = {k: v for k, v in {**_DEFAULTS, **(parameters or {})}.items() if v is not None}
        if not 0 < timeout_s <= 86_400:
            raise InvalidInput(f"--timeout is {timeout_s:g}. Give seconds, above 0 and up to a day.")
        self._timeout_s = timeout_s
        self._top_logprobs = 0 if "logprobs" in (parameters or ()) else _TOP_LOGPROBS[0]
        self._key = os.environ.get(API_KEY, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise InvalidInput(
                f"{API_KEY} holds a space, or a character that is not ASCII. Give only the key."
            )
        authorization = {"authorization": f"Bearer {self._key}"} if self._key else {}
        self._client = httpx.Client(
            headers={"content-type": "application/json", **authorization},
            timeout=timeout_s,
            limits=httpx.Limits(max_connections=MAX_CONCURRENCY),
            # This still reads SSL_CERT_FILE and SSL_CERT_DIR, which `trust_env` would turn off too.
            verify=httpx.create_ssl_context(),
            trust_env=False,
            follow_redirects=False,
            proxy=_http_url(proxy, "--proxy") if proxy else None,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def __call__(self, prompt: str) -> Reply:
        request = {"model": self.model_name, "messages": [{"role": "user", "content": str(prompt)}]}
        for top in [each for each in _TOP_LOGPROBS if each <= self._top_logprobs]:
            logprobs = {"logprobs": True, "top_logprobs": top} if top else {}
            response, body = self._post(orjson.dumps({**request, **self.parameters, **logprobs}))
            if response.status_code not in (400, 403, 422) or b"logprobs" not in body.lower():
                break
        if not response.is_success:
            raise self._error(response, body)
        # Only a success shows what was refused, since any error may quote the whole request.
        self._top_logprobs = min(self._top_logprobs, top)
        try:
            return _reply(orjson.loads(body))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise RetryLater(f"{self._shown} did not send a chat completion: {self._quote(body)}") from None

    def _post(self, request: bytes) -> tuple[httpx.Response, bytes]:
        deadline, body = time.monotonic() + self._timeout_s, bytearray()
        try:
            with self._client.stream("POST", self._url, content=request) as response:
                for chunk in response.iter_bytes():
                    body += chunk
                    if len(body) > MAX_REPLY_BYTES:
                        raise CallFailed(f"{self._shown} sent over {MAX_REPLY_BYTES >> 20} MiB.")
                    if time.monotonic() > deadline:
                        raise httpx.ReadTimeout("")
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise RetryLater(f"{self._shown} cannot be reached: {self._quote(error)}", fatal=True) from None
        except httpx.TimeoutException:
            raise RetryLater(
                f"{self._shown} did not answer within --timeout, {self._timeout_s:g} s."
            ) from None
        except httpx.HTTPError as error:
            raise RetryLater(f"{self._shown} broke off its reply: {self._quote(error)}") from None
        return response, bytes(body)

    def _error(self, response: httpx.Response, body: bytes) -> Exception:
        status = response.status_code
        answered = f"{self._shown} answered {status}"
        if 300 <= status < 400:
            return InvalidInput(f"{answered}, a redirect, which is not followed. Give the final address.")
        if status == 401:
            # Servers quote part of a wrong key.
            return InvalidInput(f"{answered}. Set {API_KEY} to a key that it accepts.")
        said = f"{answered}: {self._quote(_error_message(body))}"
        if b"insufficient_quota" in body:
            return Unavailable(said)
        if status in (408, 409, 429) or status >= 500:
            return RetryLater(said, retry_after_s(response.headers), fatal=status in (429, 503))
        if status not in (400, 413, 422):
            hint = " Check --model, and --endpoint, which usually ends in /v1." if status == 404 else ""
            return InvalidInput(said + hint)
        named = [name for name in self.parameters if name in said]
        return CallFailed(said + (f" --param {named[0]}=null leaves that out." if named else ""))

    def _quote(self, said: object) -> str:
        text = said.decode(errors="replace") if isinstance(said, bytes) else str(said)
        for secret in filter(None, (self._key, self._url.query.decode())):
            text = text.replace(secret, "…")
        return printable(" ".join(text.split())[:_QUOTED_CHARACTERS].rstrip(".") or "nothing") + "."


def retry_after_s(headers: Mapping[str, str]) -> float | None:
    """A date is compared with the server's own clock, since ours may differ."""
    value = headers.get("retry-after", "")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    if (until := _http_date(value)) is None:
        return None
    return max(0.0, (until - (_http_date(headers.get("date", "")) or datetime.now(UTC))).total_seconds())


def _http_date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date.replace(tzinfo=date.tzinfo or UTC)


def _http_url(text: str, option: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host and 0 < (url.port or 80) < 1 << 16:
            return url
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise InvalidInput(f"{option} is not a URL. Give one that begins with http:// or https://.")


def _error_message(body: bytes) -> object:
    try:
        return orjson.loads(body)["error"]["message"]
    except (ValueError, LookupError, TypeError):
        return body


def _reply(completion: Any) -> Reply:
    choice = completion["choices"][0]
    # The content is null after a refusal, or if reasoning used up the tokens.
    content = choice["message"].get("content") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    tokens = [_token(each) for each in (choice.get("logprobs") or {}).get("content") or ()]
    used = int((completion.get("usage") or {}).get("total_tokens") or 0)
    return Reply(content.strip(), tokens, used, cut_off=choice.get("finish_reason") == "length")


def _token(entry: Any) -> Token:
    # llama.cpp writes a probability of zero as null.
    alternatives = [
        (str(each["token"]), math.exp(min(each["logprob"], 0)))
        for each in entry.get("top_logprobs") or ()
        if each["logprob"] is not None
    ]
    return Token(bytes(list(entry.get("bytes") or entry["token"].encode())), alternatives)
