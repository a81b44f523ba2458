"""An item of the `discover` setting, and what a look at it gives."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_FORMS = (
    rf"(?P<kind>kubernetes)(?P<tls>\+https)?://(?P<namespace>{_LABEL})/(?P<name>{_LABEL})"
    rf"(?::(?P<port>{_LABEL}))?",
    r"(?P<kind>dns)(?P<tls>\+https)?://(?P<name>(?a:[\w-]{1,63}\.)*(?a:[\w-]{1,63})\.?)"
    r":(?P<port>[0-9]{1,5})",
)


class DiscoveryError(Exception):
    """The source cannot be read. The message says why, and holds no credential."""


class Source(NamedTuple):
    text: str
    kind: str
    tls: bool
    # Of the Service, or in DNS.
    name: str
    port: str | None
    namespace: str = ""

    @property
    def certificate_name(self) -> str:
        """Certificates are issued for a service, since its members' addresses are not known."""
        return f"{self.name}.{self.namespace}.svc" if self.namespace else self.name.rstrip(".")

    def url(self, address: str, port: int | str | None) -> str:
        host = f"[{address}]" if ":" in address else address
        return f"{'https' if self.tls else 'http'}://{host}:{port}"

    def name_for(self, url: str) -> str:
        """For a worker that has none. Clients see names, so this does not give the address."""
        return f"{self.name.partition('.')[0]}-{short_hash(url)}"


class Endpoint(NamedTuple):
    url: str
    name: str
    # A pod's UID, which tells it from an earlier pod with its name or address.
    instance: str = ""
    ready: bool = True
    terminating: bool = False


class Listing(NamedTuple):
    """All that a source has now."""

    endpoints: Sequence[Endpoint]
    # How long an endpoint that is missing from it may yet turn up again.
    grace_seconds: float
    # The source answered, but knows no such service.
    problem: str | None = None
    # The list that held these was deleted, which says nothing about them.
    orphans: Sequence[Endpoint] = ()


def parse_source(text: str) -> Source:
    for form in _FORMS:
        if found := re.fullmatch(form, text):
            parts = found.groupdict()
            if (port := parts["port"]) and port.isdigit() and not 0 < int(port) < 65536:
                raise ValueError(f"{text!r} has no port from 1 to 65535")
            tls = bool(parts["tls"])
            return Source(text, parts["kind"], tls, parts["name"], port, parts.get("namespace", ""))
    raise ValueError(
        f"{text!r} is neither kubernetes://NAMESPACE/SERVICE[:PORT] nor dns://NAME:PORT"
    )


def short_hash(text: str) -> str:
    return xxh3_64_hexdigest(text.encode())[:6]
