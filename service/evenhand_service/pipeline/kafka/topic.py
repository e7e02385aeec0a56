"""Connects to Kafka, creates and describes the topic, and diagnoses failures to connect."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.conn import collect_hosts, create_conn

from evenhand.errors import Unavailable
from evenhand_service.pipeline.kafka.durability import default_replication, topic_configs
from evenhand_service.runtime.settings import Settings

log = logging.getLogger(__name__)

TIMEOUT_MS = 10_000
CLOSE_S = 2.0
_stopping: set[asyncio.Task[None]] = set()


class KafkaUnavailable(Unavailable, OSError):
    """Kafka cannot be used for now. The message says why, and what would help."""


class Durability(NamedTuple):
    brokers: int
    replicas: int
    """Of the partition that has the fewest."""
    configs: dict[str, str] | None
    """None if this user may not read them."""


def topic_name(settings: Settings) -> str:
    return f"{settings.namespace}.events"


def client_options(settings: Settings) -> dict[str, Any]:
    """Keep the result: making a TLS context blocks for tens of milliseconds."""
    return settings.kafka_options() | {"client_id": "evenhand", "request_timeout_ms": TIMEOUT_MS}


async def ensure_topic(settings: Settings, options: dict[str, Any], partitions: int) -> None:
    """Create the topic only if it is absent, so that one made by others needs no right to create."""
    name = topic_name(settings)
    async with _admin(options) as admin:
        # Asking for the topic by name could make the broker create it, with its own number of partitions.
        if name not in await admin.list_topics():
            await _create(admin, name, partitions, settings.kafka_replication)
            return
        [description] = await admin.describe_topics([name])
        if 0 < (found := len(description["partitions"])) < partitions:
            raise KafkaUnavailable(
                f"the topic {name} has {found} partitions, and this namespace uses {partitions}. "
                f"Add the rest: kafka-topics --alter --topic {name} --partitions {partitions}"
            )


async def describe_durability(name: str, options: dict[str, Any]) -> Durability:
    async with _admin(options) as admin:
        # As in `ensure_topic`, asking for an absent topic by name could create it.
        topics = await admin.describe_topics([name]) if name in await admin.list_topics() else []
        replicas = [len(partition["replicas"]) for topic in topics for partition in topic["partitions"]]
        if not replicas:
            raise KafkaUnavailable(f"the topic {name} is absent")
        [response] = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, name)])
        [(code, _, _, _, entries)] = response.resources
        if code and code != errors.TopicAuthorizationFailedError.errno:
            raise errors.for_code(code)
        configs = None if code else {key: value for key, value, *_ in entries}
        return Durability(len((await admin.describe_cluster())["brokers"]), min(replicas), configs)


async def stop_client(client: Any) -> None:
    """Stop a producer or a consumer. If its broker is slow, that goes on without the caller.

    Cancelling it instead would leave the client's tasks and connections running for ever.
    """

    async def stop() -> None:
        with suppress(Exception):
            await client.stop()

    task = asyncio.create_task(stop())
    _stopping.add(task)
    task.add_done_callback(_stopping.discard)
    await asyncio.wait([task], timeout=CLOSE_S)


@asynccontextmanager
async def _admin(options: dict[str, Any]) -> AsyncIterator[AIOKafkaAdminClient]:
    admin = AIOKafkaAdminClient(**options)
    try:
        try:
            await admin.start()
        except errors.KafkaConnectionError:
            raise KafkaUnavailable(await _diagnose(options)) from None
        yield admin
    finally:
        await admin.close()


async def _create(admin: AIOKafkaAdminClient, name: str, partitions: int, replication: int | None) -> None:
    replication = replication or default_replication(len((await admin.describe_cluster())["brokers"]))
    topic = NewTopic(name, partitions, replication, topic_configs=topic_configs(replication))
    response = await admin.create_topics([topic])
    _, code, *detail = response.topic_errors[0]
    if not code:
        log.info("Created the topic %s: %d partitions, replication %d", name, partitions, replication)
    elif code != errors.TopicAlreadyExistsError.errno:
        raise KafkaUnavailable(
            f"the topic {name} is absent or hidden from this user, and Kafka will not create it "
            f"({errors.for_code(code).message}: {' '.join(filter(None, detail))}). Have it made with "
            f"{partitions} partitions, and allow this user to read and write it"
        )


async def _diagnose(options: dict[str, Any]) -> str:
    """aiokafka reports every failure to start alike, so connect once more to learn the cause."""
    host, port, _ = collect_hosts(options["bootstrap_servers"], randomize=False)[0]
    where = f"Kafka at {host}:{port}"
    try:
        connection = await create_conn(
            host, port, **{k: v for k, v in options.items() if k != "bootstrap_servers"}
        )
    except errors.SaslAuthenticationFailed:
        return f"{where} refused the user name or password. Check EVENHAND_KAFKA_USERNAME and _PASSWORD"
    except (errors.UnsupportedSaslMechanismError, errors.IllegalSaslStateError):
        return f"{where} does not offer {options['sasl_mechanism']}. Check EVENHAND_KAFKA_SASL_MECHANISM"
    except ssl.SSLCertVerificationError as error:
        return f"{where} has an untrusted certificate ({error.verify_message}). Check EVENHAND_KAFKA_CA_FILE"
    except TimeoutError:
        return f"{where} does not answer"
    except (ConnectionResetError, ssl.SSLError, errors.KafkaError):
        return f"{where} closed the connection. If it is up, check EVENHAND_KAFKA_TLS and the SASL settings"
    except OSError as error:
        return f"cannot connect to {where}: {error.strerror or error}"
    connection.close()
    return f"{where} takes connections but no requests. If it needs SASL, set EVENHAND_KAFKA_SASL_MECHANISM"
