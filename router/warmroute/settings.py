"""Every setting of `warmroute serve`. A flag beats a variable, which beats the config file."""

import difflib
import logging
from collections import Counter
from collections.abc import Hashable, Mapping
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import msgspec
import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    model_validator,
)

from warmroute.discovery.source import parse_source

log = logging.getLogger(__name__)

ENV_PREFIX = "WARMROUTE_"
_RELOADED = (
    "workers",
    "discover",
    "api_keys",
    "tenants",
    "requests_per_minute",
    "max_concurrent",
    "salt_secret",
)


class SettingsError(Exception):
    pass


def worker_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.username or parts.password:
        raise ValueError("a URL cannot hold credentials; use worker_api_key")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{url!r} is not a URL like http://gpu-1:8000")
    if parts.query or parts.fragment:
        raise ValueError(f"{url!r} has a query or fragment")
    # Clients are given the address with /v1, so that is the form people have at hand.
    return url.rstrip("/").removesuffix("/v1")


def _listed(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _mapping(value: Any) -> Any:
    """A variable holds a mapping as JSON."""
    try:
        return msgspec.json.decode(value) if isinstance(value, str) else value
    except msgspec.DecodeError:
        raise ValueError("must be a JSON object") from None


def _distinct(urls: list[str]) -> list[str]:
    if repeated := {url for url in urls if urls.count(url) > 1}:
        raise ValueError(f"{min(repeated)} is listed twice")
    return urls


def _redis_url(url: SecretStr) -> SecretStr:
    # redis is slow to import, and most commands do not need it.
    from warmroute.index.urls import client_for

    client_for(url.get_secret_value())
    return url


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, and YAML reads this as true or false")
    return value


def _stripped(value: Any) -> Any:
    """A secret made with `echo` ends in a newline, which no header can hold."""
    if isinstance(value, str) and not ((value := value.strip()) and value.isprintable()):
        raise ValueError("must be printable text on one line")
    return value


Number = BeforeValidator(_not_boolean)
Port = Annotated[int, Number, Field(ge=0, le=65535)]
Count = Annotated[int, Number, Field(gt=0)]
Seconds = Annotated[float, Number, Field(gt=0, allow_inf_nan=False)]
Amount = Annotated[float, Number, Field(ge=0, allow_inf_nan=False)]
Secret = Annotated[SecretStr, BeforeValidator(_stripped)]
Secrets = Annotated[list[Secret], BeforeValidator(_listed)]
TenantName = Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]


class TenantSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    keys: Annotated[Secrets, Field(min_length=1)]
    requests_per_minute: Seconds | None = None
    max_concurrent: Count | None = None
    priority: Literal["high", "normal", "low"] = "normal"

    def with_defaults(self, settings: "Settings") -> Self:
        names = {"requests_per_minute", "max_concurrent"} - self.model_fields_set
        return self.model_copy(update={name: getattr(settings, name) for name in names})


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    workers: Annotated[
        list[Annotated[str, AfterValidator(worker_url)]],
        BeforeValidator(_listed),
        AfterValidator(_distinct),
    ] = []
    discover: Annotated[
        list[Annotated[str, AfterValidator(lambda text: parse_source(text).text)]],
        BeforeValidator(_listed),
        AfterValidator(_distinct),
    ] = []
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: Port = 8000
    admin_host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    admin_port: Port = 8001
    processes: Annotated[Count, Field(le=64)] = 1
    redis: Annotated[Secret, AfterValidator(_redis_url)] | None = None
    tokenizer: str | None = None
    policy: Literal["warmroute", "round-robin", "least-requests"] = "warmroute"
    api_keys: Secrets = []
    tenants: Annotated[dict[TenantName, TenantSettings], BeforeValidator(_mapping)] = {}
    requests_per_minute: Seconds | None = None
    max_concurrent: Count | None = None
    salt_secret: Secret | None = None
    trust_clients: bool = False
    worker_api_key: Secret | None = None
    admin_token: Secret | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    worker_ca: Path | None = None
    max_body_bytes: Count = 32 * 1024 * 1024
    max_messages: Count = 100_000
    max_requests: Count = 20_000
    max_connections: Count = 50_000
    prompt_memory_bytes: Annotated[int, Number, Field(ge=0)] = 512 * 1024 * 1024
    max_hold: Amount = 60.0
    max_queue: Annotated[int, Number, Field(ge=0)] = 4096
    health_interval: Seconds = 1.0
    stall_timeout: Seconds = 60.0
    shutdown_delay: Amount = 0.0
    shutdown_timeout: Seconds = 30.0
    insights: bool = True
    insights_hours: Annotated[int, Field(ge=1, le=168)] = 24
    insights_memory_bytes: Annotated[int, Field(ge=65_536)] = 256 * 1024 * 1024
    input_price: Amount = 1.0
    cache_write_factor: Amount = 1.25
    cache_read_factor: Amount = 0.1
    prefill_watts: Amount = 700.0
    decode_watts: Amount = 380.0
    stabilise: bool = False
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"
    otlp_endpoint: str | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (self.workers or self.discover):
            raise ValueError(
                "no workers: pass --worker URL for each vLLM server; "
                "`serve` and `doctor` also take --discover SOURCE"
            )
        keys = [*self.api_keys, *(key for group in self.tenants.values() for key in group.keys)]
        if len({key.get_secret_value() for key in keys}) < len(keys):
            raise ValueError("api_keys and tenants: a key is listed twice")
        if not keys and (self.requests_per_minute or self.max_concurrent):
            raise ValueError("requests_per_minute and max_concurrent need api_keys or tenants")
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key needs tls_cert")
        if not (is_loopback(self.admin_host) or self.admin_token):
            raise ValueError(
                "admin_host: the admin port can drain workers, so on this address it needs "
                f"{ENV_PREFIX}ADMIN_TOKEN"
            )
        return self


def load_settings(
    flags: Mapping[str, Any], environ: Mapping[str, str], config: Path | None
) -> Settings:
    """`flags` holds None, or an empty list, for a flag that was not given."""
    given: dict[str, tuple[Any, str]] = {}
    if config:
        for key, value in _read_config(config).items():
            given[_field(str(key))] = value, f"{key} in {config}"
    for variable, value in environ.items():
        name = _field(variable.removeprefix(ENV_PREFIX).lower())
        if not variable.startswith(ENV_PREFIX) or not value or name == "config":
            continue
        if name in Settings.model_fields:
            given[name] = value, variable
        else:
            # Only a warning: Kubernetes sets such variables for a service named warmroute.
            log.warning("%s is not a setting%s", variable, _suggestion(name))
    for key, value in flags.items():
        if value not in (None, []):
            given[_field(key)] = value, "--" + key.replace("_", "-")
    try:
        settings = Settings(**{name: value for name, (value, _) in given.items()})
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            reason = problem["msg"].removeprefix("Value error, ")
            name, *inner = [str(part) for part in problem["loc"]] or [""]
            if problem["type"] == "extra_forbidden":
                reason = "not a setting" + ("" if inner else _suggestion(name))
            if name == "tenants" and inner:
                reason = f"{'.'.join(inner)}: {reason}"
            problems.append(f"{given[name][1]}: {reason}" if name else reason)
        raise SettingsError("\n".join(problems)) from None
    # A secret that was never filled in must not be taken for the wish to have no keys.
    if (keys := f"{ENV_PREFIX}API_KEYS") in environ and not (settings.api_keys or settings.tenants):
        raise SettingsError(f"{keys} is empty; unset it to let anyone send requests")
    return settings


def reloaded(old: Settings, new: Settings) -> Settings:
    """The old settings, with those of the new that can change while the router runs."""
    if (old.api_keys or old.tenants) and not (new.api_keys or new.tenants):
        raise SettingsError("with no keys left, anyone could send requests; restart for that")
    merged = old.model_copy(update={name: getattr(new, name) for name in _RELOADED})
    if waiting := [name for name, value in new if value != getattr(merged, name)]:
        log.warning("these change only at a restart: %s", ", ".join(waiting))
    return merged


def reveal(secret: SecretStr | None) -> str | None:
    return secret.get_secret_value() if secret else None


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """PyYAML would let the last of two equal keys win, and so lose settings in silence."""
        for name, count in Counter(_field(str(key.value)) for key, _ in node.value).items():
            if count > 1:
                raise ValueError(f"{name} is given twice")
        return super().construct_mapping(node, deep)


def _read_config(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            content = yaml.load(file, _Loader)
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise SettingsError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict | None):
        raise SettingsError(f"{path} must hold settings as `name: value` lines")
    return content or {}


def _field(key: str) -> str:
    """A setting may be spelled as its flag is."""
    return "workers" if key == "worker" else key.replace("-", "_")


def _suggestion(name: str) -> str:
    close = difflib.get_close_matches(name, Settings.model_fields, n=1)
    return f"; did you mean {close[0]}?" if close else ""
