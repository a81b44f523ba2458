"""Where each signal is sent, from the router's setting and OpenTelemetry's variables."""

import logging
import re
from collections.abc import Mapping
from typing import Literal

from warmroute.settings import SettingsError

log = logging.getLogger(__name__)

_PREFIX = "OTEL_EXPORTER_OTLP"


def endpoint(
    signal: Literal["traces", "metrics"], setting: str | None, environ: Mapping[str, str]
) -> str | None:
    """None unless a collector is named: the SDK alone would fall back to a default address."""
    own = f"{_PREFIX}_{signal.upper()}"
    if environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").lower() == "none":
        return None
    if setting:
        return f"{_checked('otlp_endpoint', setting).rstrip('/')}/v1/{signal}"
    whole, base = environ.get(f"{own}_ENDPOINT"), environ.get(f"{_PREFIX}_ENDPOINT")
    protocol = environ.get(f"{own}_PROTOCOL") or environ.get(f"{_PREFIX}_PROTOCOL")
    if (whole or base) and protocol == "grpc":
        # Often set for a whole cluster, so it must not keep the router from starting.
        log.warning("%s are not sent by gRPC; set otlp_endpoint to the HTTP port", signal)
        return None
    if whole:
        return _checked(f"{own}_ENDPOINT", whole)
    return f"{_checked(f'{_PREFIX}_ENDPOINT', base).rstrip('/')}/v1/{signal}" if base else None


def _checked(source: str, url: str) -> str:
    if not re.fullmatch(r"https?://[^\s/]\S*", url):
        # The URL is not quoted, since it may hold a password.
        raise SettingsError(f"{source} must be an http or https URL, such as http://collector:4318")
    return url
