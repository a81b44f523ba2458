"""Every setting of `warmroute serve`. A flag beats a variable, which beats the config file."""

import difflib
import logging
from collections.abc import Mapping
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
)
from redis.connection import parse_url

log = logging.getLogger(__name__)

ENV_PREFIX = "WARMROUTE_"


class SettingsError(Exception):
    pass


def _worker_url(url: str) -> str:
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


def _distinct(urls: list[str]) -> list[str]:
    if repeated := {url for url in urls if urls.count(url) > 1}:
        raise ValueError(f"{min(repeated)} is listed twice")
    return urls


def _redis_url(url: SecretStr) -> SecretStr:
    parse_url(url.get_secret_value())  # type: ignore[no-untyped-call]
    return url


Port = Annotated[int, Field(ge=0, le=65535)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    workers: Annotated[
        list[Annotated[str, AfterValidator(_worker_url)]],
        BeforeValidator(_listed),
        AfterValidator(_distinct),
        Field(min_length=1),
    ]
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: Port = 8000
    admin_host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    admin_port: Port = 8001
    redis: Annotated[SecretStr, AfterValidator(_redis_url)] | None = None
    tokenizer: str | None = None
    policy: Literal["warmroute", "round-robin", "least-requests"] = "warmroute"
    worker_api_key: SecretStr | None = None
    max_body_bytes: Annotated[int, Field(gt=0)] = 32 * 1024 * 1024
    admin_token: SecretStr | None = None
    max_hold: Amount = 60.0
    max_queue: Annotated[int, Field(ge=0)] = 4096
    health_interval: Seconds = 1.0
    stall_timeout: Seconds = 60.0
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
    if "workers" not in given:
        raise SettingsError("no workers: pass --worker URL for each vLLM server")
    try:
        settings = Settings(**{name: value for name, (value, _) in given.items()})
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            name = str(problem["loc"][0])
            reason = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                reason = "not a setting" + _suggestion(name)
            problems.append(f"{given[name][1]}: {reason}")
        raise SettingsError("\n".join(problems)) from None
    if not (is_loopback(settings.admin_host) or settings.admin_token):
        raise SettingsError(
            f"{given['admin_host'][1]}: the admin port can drain workers, so on this address it "
            f"needs {ENV_PREFIX}ADMIN_TOKEN"
        )
    return settings


def reveal(secret: SecretStr | None) -> str | None:
    return secret.get_secret_value() if secret else None


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _read_config(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            content = yaml.safe_load(file)
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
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
