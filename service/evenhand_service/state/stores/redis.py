"""The store of a cluster: Redis hashes under the namespace, changed by idempotent Lua scripts."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from evenhand_service.runtime.settings import Settings
from evenhand_service.state.stores.base import VERSIONS, Head, Published, Store, StoreUnavailable

TIMEOUT_S = 2.0
HOLD_S = 1.5
"""How long new versions wait after Redis may have lost data: time for nodes to poll, and restore theirs."""

# After a failover the old primary may keep its connections, and answer reads with data that never changes
# again. So every read comes with a write that changes nothing, which a replica refuses with READONLY.
_REQUIRE_PRIMARY = """
local probe = redis.pcall('HDEL', KEYS[1], '')
if type(probe) == 'table' and string.find(probe.err, 'READONLY') then
    return redis.error_reply('READONLY This is a replica.')
end
"""
# An epoch begins when the namespace is found empty, or served by another Redis process than before: a restart
# or a failover, either of which can rewind it. Where INFO is denied, only emptying is noticed.
_EPOCH = """
local info = redis.pcall('INFO', 'server')
local run = type(info) == 'string' and string.match(info, 'run_id:(%x+)') or ''
local time = redis.call('TIME')
local now = time[1] .. string.format('.%06d', time[2])
if redis.call('HGET', KEYS[1], 'run') ~= run then redis.call('HSET', KEYS[1], 'run', run, 'epoch', now) end
local epoch = redis.call('HGET', KEYS[1], 'epoch')
local head = redis.call('HGET', KEYS[1], 'head') or ''
"""
_HEAD = _REQUIRE_PRIMARY + _EPOCH + "return {head, epoch, now}"
_MOVE_HEAD = (
    _REQUIRE_PRIMARY
    + _EPOCH
    + """
if head ~= ARGV[1] or epoch ~= ARGV[2] then return 0 end
redis.call('HSET', KEYS[2], ARGV[3], ARGV[4])
redis.call('HSET', KEYS[1], 'head', ARGV[3])
return 1
"""
)
# One hash holds a partition's fence and its documents, so that eviction cannot leave one without the other.
# Each update names the one before it, so that it is never laid over a copy that has missed that one.
_PUBLISH = (
    _REQUIRE_PRIMARY
    + """
local last = redis.call('HMGET', KEYS[1], 'position', 'writer')
if last[1] and last[1] > ARGV[1] then return 'stale' end
if ARGV[3] == 'whole' then redis.call('DEL', KEYS[1]) elseif last[2] ~= ARGV[4] then return 'needs_whole' end
redis.call('HSET', KEYS[1], 'position', ARGV[1], 'writer', ARGV[2])
for i = 5, #ARGV, 2 do redis.call('HSET', KEYS[1], 'document:' .. ARGV[i], ARGV[i + 1]) end
return 'ok'
"""
)


class RedisStore(Store):
    def __init__(self, settings: Settings) -> None:
        assert settings.redis is not None
        url = settings.redis.get_secret_value()
        options: dict[str, Any] = {"socket_timeout": TIMEOUT_S, "socket_connect_timeout": TIMEOUT_S}
        # The client closes the connection before it retries, and the new one leads to the new primary.
        options["retry"] = Retry(NoBackoff(), 1, supported_errors=(redis.ReadOnlyError,))
        if settings.redis_password:
            options["password"] = settings.redis_password.get_secret_value()
        if settings.redis_ca_file:
            options["ssl_ca_certs"] = str(settings.redis_ca_file)
        self._client: Any = redis.Redis.from_url(url, **options)
        self._address = urlsplit(url).netloc.rpartition("@")[2]
        self._namespace = settings.namespace
        self._state = f"{self._namespace}:store"
        self._last_updates: dict[int, str] = {}

    def check(self) -> None:
        """Redis checks its own files."""

    def head(self) -> Head:
        with self._errors():
            digest, epoch, now = self._client.eval(_HEAD, 1, self._state)
        age_s = float(now) - float(epoch)
        # A clock set back must not hold writes until it catches up.
        return Head(digest.decode(), epoch.decode(), HOLD_S - age_s if 0 <= age_s < HOLD_S else 0)

    def move_head(self, seen: Head, digest: str, version: bytes) -> bool:
        with self._errors():
            keys = [self._state, self._notes(VERSIONS)]
            return bool(self._client.eval(_MOVE_HEAD, 2, *keys, seen.digest, seen.epoch, digest, version))

    def pin_partitions(self, count: int) -> int:
        with self._errors():
            pin = self._client.pipeline().hsetnx(self._state, "partitions", count)
            return int(pin.hget(self._state, "partitions").execute()[1])

    def publish(
        self, partition: int, position: int, writer: str, documents: Mapping[str, bytes], *, whole: bool
    ) -> Published:
        update, previous = secrets.token_hex(8), self._last_updates.get(partition, "")
        self._last_updates[partition] = update
        # Lua's numbers are doubles. As text of one width, 64-bit positions compare exactly.
        fence = [f"{position + 2**63:020}", writer + update, "whole" if whole else "part", writer + previous]
        pairs: list[Any] = [word for pair in documents.items() for word in pair]
        with self._errors():
            outcome = self._client.eval(_PUBLISH, 1, self._partition(partition), *fence, *pairs)
        return Published(outcome.decode())

    def documents(self, partitions: int, names: Sequence[str]) -> list[dict[str, bytes]]:
        if not names:
            return [{} for _ in range(partitions)]
        fields = [f"document:{name}" for name in names]
        found = self._read(*(("HMGET", self._partition(number), *fields) for number in range(partitions)))
        return [
            {name: value for name, value in zip(names, values, strict=True) if value is not None}
            for values in found
        ]

    def put_note(self, kind: str, key: str, value: bytes) -> None:
        with self._errors():
            self._client.hset(self._notes(kind), key, value)

    def note(self, kind: str, key: str) -> bytes | None:
        value: bytes | None = self._read(("HGET", self._notes(kind), key))[0]
        return value

    def notes(self, kind: str) -> dict[str, bytes]:
        [found] = self._read(("HGETALL", self._notes(kind)))
        return {key.decode(): value for key, value in found.items()}

    def note_keys(self, kind: str) -> set[str]:
        [keys] = self._read(("HKEYS", self._notes(kind)))
        return {key.decode() for key in keys}

    def drop_note(self, kind: str, key: str) -> None:
        with self._errors():
            self._client.hdel(self._notes(kind), key)

    def close(self) -> None:
        self._client.close()

    def _read(self, *commands: tuple[str, ...]) -> list[Any]:
        """The primary's replies, in one round trip."""
        pipeline = self._client.pipeline(transaction=False).eval(_REQUIRE_PRIMARY, 1, self._state)
        for command in commands:
            pipeline.execute_command(*command)
        with self._errors():
            replies: list[Any] = pipeline.execute()
        return replies[1:]

    def _notes(self, kind: str) -> str:
        return f"{self._namespace}:notes:{kind}"

    def _partition(self, partition: int) -> str:
        return f"{self._namespace}:partition:{partition}"

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except redis.AuthenticationError as error:
            raise StoreUnavailable(
                f"Redis at {self._address} refused the login: the password is wrong or missing. "
                "Set EVENHAND_REDIS_PASSWORD, or put it in the URL."
            ) from error
        except redis.ReadOnlyError as error:
            raise StoreUnavailable(
                f"Redis at {self._address} is a read-only replica. The address must lead to the primary."
            ) from error
        except (redis.RedisError, OSError) as error:
            raise StoreUnavailable(f"Redis at {self._address} is unavailable: {error}") from error
