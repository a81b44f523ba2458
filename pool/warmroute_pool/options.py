"""The settings in the pool's entry of `secondary_tiers`."""

import os
from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta
from redis.connection import parse_url

URL_VARIABLE = "WARMROUTE_POOL_URL"


class ConfigError(ValueError):
    """A setting with which the pool would be unsafe or useless. The message names the fix."""


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    url: str = ""
    threads: Annotated[int, Meta(ge=1, le=64)] = 4
    timeout_seconds: Annotated[float, Meta(ge=0.01, le=600)] = 2.0
    transfer_seconds: Annotated[float, Meta(gt=0, le=3600)] = 30.0
    ttl_seconds: Annotated[int, Meta(ge=1, le=365 * 86400)] = 86400
    refresh_seconds: Annotated[int, Meta(ge=1, le=3600)] = 30
    retention_share: Annotated[float, Meta(ge=0, le=0.9)] = 0.5
    weights_id: str = ""
    share_lora: bool = False


def read_options(given: Mapping[str, object]) -> Options:
    try:
        options = msgspec.convert({"url": os.environ.get(URL_VARIABLE, ""), **given}, Options)
    except msgspec.ValidationError as error:
        known = ", ".join(Options.__struct_fields__)
        raise ConfigError(f"Bad pool option: {error}. The options are {known}.") from None
    if not options.url:
        raise ConfigError(f'The pool needs a store: set its "url" option or {URL_VARIABLE}.')
    try:
        parse_url(options.url)  # type: ignore[no-untyped-call]
    except ValueError:
        # The parser's message can quote part of a password.
        raise ConfigError(
            "The pool's URL must look like redis://:password@host:6379, with rediss:// for TLS "
            "and special characters in the password percent-encoded."
        ) from None
    return options
