"""TLS towards clients and towards workers."""

import ssl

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


def worker_context(settings: Settings) -> ssl.SSLContext | None:
    """None trusts the system's authorities."""
    if settings.worker_ca is None:
        return None
    try:
        return ssl.create_default_context(cafile=settings.worker_ca)
    except OSError as error:
        raise SettingsError(f"cannot use worker_ca {settings.worker_ca}: {error}") from None
