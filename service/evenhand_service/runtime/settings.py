"""A server's settings, from command-line options first and then `EVENHAND_*` environment variables."""

import ipaddress
import os
import re
import secrets
import ssl
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import (
    Field,
    FilePath,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, SettingsConfigDict

from evenhand.config.fields import NAME_PATTERN
from evenhand.errors import InvalidInput
from evenhand_service.runtime.disk import write_atomically
from evenhand_service.runtime.subscribers import SigningSecret, Subscriber, parse_subscribers

_SECRETS = (
    "redis",
    "redis_password",
    "api_key",
    "admin_token",
    "token",
    "webhook_url",
    "webhook_secret",
    "webhooks",
    "kafka_password",
    "oidc_client_secret",
)
_SPARK = re.compile(r"local(\[[\d*, ]+\])?|yarn|(spark|k8s|sc)://\S+")
_ORIGIN = re.compile(r"https?://[^\s/?#@]+/?")
_LOOPBACK_URL = re.compile(r"http://(localhost|127\.0\.0\.1|\[::1\])(:\d{1,5})?(/\S*)?")
_HOST_AND_PORT = re.compile(r"[^\s,/@]+:\d{1,5}")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def variable(field: str) -> str:
    return f"EVENHAND_{field.upper()}"


class Settings(BaseSettings):
    """Each secret can also be read from the file that `EVENHAND_<NAME>_FILE` names."""

    model_config = SettingsConfigDict(
        env_prefix="EVENHAND_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    config: Path | None = None
    data_dir: Path = Path(".evenhand")
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    workers: int = Field(1, ge=1, le=1024)
    namespace: str = Field("evenhand", pattern=NAME_PATTERN, max_length=100)
    archive: str | None = None
    engine: str | None = None
    partitions: int = Field(12, ge=1, le=1024)
    journal_quota_bytes: int = Field(10 * 2**30, ge=1)
    drain_s: float = Field(10, ge=0, allow_inf_nan=False)

    api_key: SecretStr | None = None
    admin_token: SecretStr | None = None
    token: SecretStr | None = None
    webhook_url: SecretStr | None = None
    webhook_secret: SigningSecret | None = None
    webhooks: SecretStr | None = None

    public_url: str | None = None
    oidc_issuer: str | None = None
    oidc_client_id: str | None = None
    oidc_client_secret: SecretStr | None = None
    oidc_scopes: str = "openid email profile"
    oidc_name_claim: str = "email"
    oidc_groups_claim: str = "groups"
    oidc_admin_groups: str = ""
    oidc_editor_groups: str = ""
    oidc_viewer_groups: str = ""

    redis: SecretStr | None = None
    redis_password: SecretStr | None = None
    redis_ca_file: FilePath | None = None

    kafka: str | None = None
    kafka_replication: int | None = Field(None, ge=1)
    kafka_session_s: float = Field(6, ge=1, le=1800)
    kafka_tls: bool = False
    kafka_ca_file: FilePath | None = None
    kafka_cert_file: FilePath | None = None
    kafka_key_file: FilePath | None = None
    kafka_sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] | None = None
    kafka_username: str | None = None
    kafka_password: SecretStr | None = None

    log_format: Literal["auto", "json", "text"] = "auto"
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @classmethod
    def load(cls, **options: Any) -> Self:
        """Options that are not None override the environment. Raises `InvalidInput`."""
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            raise InvalidInput("\n".join(map(_describe, error.errors()))) from None

    @property
    def journal_root(self) -> Path:
        return self.data_dir / "journal" / self.namespace

    @property
    def members_root(self) -> Path:
        return self.data_dir / "members" / self.namespace

    @property
    def cluster(self) -> bool:
        return self.redis is not None

    @property
    def subscribers(self) -> list[Subscriber]:
        return parse_subscribers(self.webhooks.get_secret_value()) if self.webhooks else []

    @property
    def archive_location(self) -> str:
        return self.archive or str(self.data_dir / "archive")

    @property
    def admin_token_path(self) -> Path:
        return self.data_dir / "admin-token"

    def find_admin_token(self) -> str | None:
        """The token that was set, else the one that a server generated into the data directory."""
        if self.admin_token:
            return self.admin_token.get_secret_value()
        return self.admin_token_path.read_text("utf-8").strip() if self.admin_token_path.exists() else None

    def with_admin_token(self) -> Self:
        """These settings with an admin token. If there is none, one is written to a file with mode 600."""
        token = self.find_admin_token()
        if not token:
            token = secrets.token_urlsafe(32)
            write_atomically(self.admin_token_path, token.encode(), mode=0o600)
        return self.model_copy(update={"admin_token": SecretStr(token)})

    def environ(self) -> dict[str, str]:
        """The environment variables that pass these settings to a child process."""
        plain = {name: v.get_secret_value() if isinstance(v, SecretStr) else v for name, v in self}
        variables = {variable(name): "" if value is None else str(value) for name, value in plain.items()}
        return variables | {variable(f"{name}_file"): "" for name in _SECRETS}

    def secret_values(self) -> set[str]:
        """Every text that must stay out of logs."""
        values = {name: secret.get_secret_value() for name in _SECRETS if (secret := getattr(self, name))}
        # The address of Redis is worth logging. Its password is not, wherever the URL holds it.
        url = urlsplit(values.pop("redis", ""))
        in_url = [url.password or "", unquote(url.password or ""), *parse_qs(url.query).get("password", [])]
        spark_tokens = re.findall(r";token=([^;]*)", self.engine or "")
        hooks = [v.get_secret_value() for each in self.subscribers for v in (each.url, each.secret) if v]
        return {*values.values(), *in_url, *spark_tokens, *hooks} - {""}

    def kafka_options(self) -> dict[str, Any]:
        """The connection arguments that aiokafka's producer, consumer and admin client share."""
        transport = "SSL" if self.kafka_tls else "PLAINTEXT"
        options: dict[str, Any] = {"bootstrap_servers": self.kafka, "security_protocol": transport}
        if self.kafka_tls:
            options["ssl_context"] = context = ssl.create_default_context(cafile=self.kafka_ca_file)
            if self.kafka_cert_file:
                context.load_cert_chain(self.kafka_cert_file, self.kafka_key_file)
        if self.kafka_password:
            options |= {
                "security_protocol": f"SASL_{transport}",
                "sasl_mechanism": self.kafka_sasl_mechanism,
                "sasl_plain_username": self.kafka_username,
                "sasl_plain_password": self.kafka_password.get_secret_value(),
            }
        return options

    @model_validator(mode="before")
    @classmethod
    def _read_secret_files(cls, values: dict[str, Any]) -> dict[str, Any]:
        for name in _SECRETS:
            source = variable(f"{name}_file")
            if values.get(name) is None and (path := os.environ.get(source)):
                try:
                    values[name] = Path(path).read_text("utf-8-sig").strip()
                except (OSError, UnicodeDecodeError) as error:
                    reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
                    raise ValueError(f"{source}: cannot read {path!r}: {reason}.") from None
                if not values[name]:
                    raise ValueError(f"{source}: {path!r} is empty. Put the secret in it.")
        return values

    @field_validator("redis", "webhook_url")
    @classmethod
    def _check_url(cls, url: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        schemes = ("redis", "rediss") if info.field_name == "redis" else ("http", "https")
        if url is not None and not _is_url(url.get_secret_value(), schemes):
            forms = " or ".join(f"{scheme}://HOST:PORT" for scheme in schemes)
            raise ValueError(f"expected {forms}, with any password percent-encoded")
        return url

    @field_validator("redis")
    @classmethod
    def _check_redis_query(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None and "?" in url.get_secret_value():
            from redis import ConnectionPool

            try:
                ConnectionPool.from_url(url.get_secret_value()).make_connection()
            except (TypeError, ValueError):
                raise ValueError("the Redis client does not take the options after `?` in the URL") from None
        return url

    @field_validator("api_key", "admin_token", "token")
    @classmethod
    def _check_token(cls, token: SecretStr | None) -> SecretStr | None:
        if token is not None and not re.fullmatch("[!-~]+", token.get_secret_value()):
            raise ValueError("expected printable ASCII with no spaces, since it travels in a header")
        return token

    @field_validator("public_url")
    @classmethod
    def _check_public_url(cls, url: str | None) -> str | None:
        if url is not None and not (_is_url(url, ("http", "https")) and _ORIGIN.fullmatch(url)):
            raise ValueError("expected the dashboard's address with no path, such as https://HOST")
        return url and url.rstrip("/")

    @field_validator("oidc_issuer")
    @classmethod
    def _check_issuer(cls, url: str | None) -> str | None:
        if url is not None and not (_is_url(url, ("https",)) or _LOOPBACK_URL.fullmatch(url)):
            raise ValueError("expected https://HOST, or http:// on loopback")
        if url is not None and "/.well-known/" in url:
            raise ValueError("expected the issuer itself, without /.well-known/openid-configuration")
        return url

    @field_validator("webhooks")
    @classmethod
    def _check_webhooks(cls, text: SecretStr | None) -> SecretStr | None:
        if text is not None:
            parse_subscribers(text.get_secret_value())
        return text

    @field_validator("engine")
    @classmethod
    def _check_engine(cls, url: str | None) -> str | None:
        if url is not None and not _SPARK.fullmatch(url):
            raise ValueError(
                "expected nothing for DuckDB, a Spark master such as spark://HOST:7077 or local[4], "
                "or Spark Connect's sc://HOST:15002"
            )
        return url

    @field_validator("kafka")
    @classmethod
    def _check_brokers(cls, text: str | None) -> str | None:
        if text is None:
            return None
        brokers = [broker.strip() for broker in text.split(",")]
        if not all(map(_HOST_AND_PORT.fullmatch, brokers)):
            raise ValueError("expected HOST:PORT, or several with commas between")
        return ",".join(brokers)

    @model_validator(mode="after")
    def _check_single_sign_on(self) -> Self:
        groups = ("oidc_admin_groups", "oidc_editor_groups", "oidc_viewer_groups")
        if not any(getattr(self, name) for name in ("oidc_issuer", "oidc_client_id", *groups)):
            return self
        needed = ("oidc_issuer", "oidc_client_id", "public_url")
        if missing := [variable(name) for name in needed if getattr(self, name) is None]:
            raise ValueError(f"Single sign-on also needs {' and '.join(missing)}.")
        if not any(getattr(self, name).strip(", ") for name in groups):
            raise ValueError(f"Nobody could sign in. Set one of {', '.join(map(variable, groups))}.")
        if "openid" not in self.oidc_scopes.split():
            raise ValueError("EVENHAND_OIDC_SCOPES must include openid, with spaces between the scopes.")
        return self

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if (self.redis is None) != (self.kafka is None):
            raise ValueError(
                "A cluster needs both --redis and --kafka. Give both, or neither for embedded mode."
            )
        if self.cluster and self.config:
            raise ValueError(
                "--config is for embedded mode. Give a cluster its config with `evenhand config apply`."
            )
        sasl = ("kafka_sasl_mechanism", "kafka_username", "kafka_password")
        missing = [variable(name) for name in sasl if getattr(self, name) is None]
        if 0 < len(missing) < len(sasl):
            raise ValueError(f"SASL also needs {' and '.join(missing)}.")
        if not self.kafka_tls and (self.kafka_ca_file or self.kafka_cert_file or self.kafka_key_file):
            raise ValueError("Kafka's certificate files are used only with TLS. Set EVENHAND_KAFKA_TLS=true.")
        if self.redis_ca_file and not (self.redis and self.redis.get_secret_value().startswith("rediss:")):
            raise ValueError(
                "EVENHAND_REDIS_CA_FILE is used only with TLS. Begin the Redis URL with rediss://."
            )
        try:
            self.kafka_options()
        except OSError as error:
            raise ValueError(f"Kafka's CA, certificate and key files must be valid PEM: {error}") from None
        return self


def _is_url(text: str, schemes: tuple[str, ...]) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in schemes and bool(url.hostname) and url.port != 0
    except ValueError:
        return False


def _describe(error: ErrorDetails) -> str:
    message = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return message
    field = str(error["loc"][0])
    value = error["input"]
    hidden = field in _SECRETS or "@" in str(value) or "token=" in str(value)
    shown = "" if hidden else f", got {str(value)!r}"
    return f"{field} ({variable(field)}): {message}{shown}."
