"""TLS towards clients and towards workers."""

import ssl
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import urlsplit

from warmroute.discovery.source import Endpoint, Source
from warmroute.settings import Settings, SettingsError


def server_context(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # An empty password makes an encrypted key an error, where OpenSSL would prompt for one.
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise SettingsError(
            f"cannot use tls_cert {settings.tls_cert} and its key: {error}"
        ) from None
    return context


class WorkerTrust(ssl.SSLContext):
    """Checks the certificate of a worker that was found by address for its service's name."""

    _names: Mapping[str | None, str] = {}

    def expect(self, found: Iterable[tuple[Source, Iterable[Endpoint]]]) -> None:
        self._names = {
            urlsplit(endpoint.url).hostname: source.certificate_name
            for source, endpoints in found
            if source.tls
            for endpoint in endpoints
        }

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        if name := self._names.get(options.get("server_hostname")):
            options["server_hostname"] = name
        return super().wrap_bio(*arguments, **options)


def worker_context(settings: Settings) -> WorkerTrust:
    context = WorkerTrust(ssl.PROTOCOL_TLS_CLIENT)
    # So that `worker_ca` may be an intermediate authority.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        if settings.worker_ca:
            context.load_verify_locations(settings.worker_ca)
        else:
            context.set_default_verify_paths()
    except OSError as error:
        raise SettingsError(f"cannot use worker_ca {settings.worker_ca}: {error}") from None
    return context
