"""A Service's EndpointSlices, read as endpoints. No I/O."""

import re
from collections.abc import Collection, Iterator
from typing import Annotated

from msgspec import Meta, Struct, field

from warmroute.discovery.source import DiscoveryError, Endpoint, Listing, Source

# An endpoint that moves to another slice may leave the old one first.
_GRACE_SECONDS = 2.0
_USUAL_PORT = "http"
# A name goes into headers and paths, and the API lets a reference hold any text.
_PLAIN_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")


class Metadata(Struct, rename="camel"):
    name: str = ""
    resource_version: str = ""


class _Conditions(Struct):
    # The API says to take an unknown readiness as ready.
    ready: bool | None = None
    terminating: bool | None = None


class _Reference(Struct):
    name: str = ""
    uid: str = ""


class _Endpoint(Struct, rename="camel"):
    addresses: Annotated[list[str], Meta(min_length=1)]
    conditions: _Conditions = field(default_factory=_Conditions)
    target_ref: _Reference = field(default_factory=_Reference)
    hostname: str = ""


class _Port(Struct):
    name: str | None = None
    port: int | None = None
    protocol: str | None = None


class Slice(Struct):
    metadata: Metadata
    endpoints: list[_Endpoint] | None = None
    ports: list[_Port] | None = None


def read_slices(
    source: Source, slices: Collection[Slice], deleted: Collection[Slice] = ()
) -> Listing:
    """`deleted` are the slices that have gone since the last reading."""
    orphans = [endpoint for each in deleted for endpoint in _endpoints(source, each)]
    if not slices:
        # Even a Service without pods has an empty slice.
        problem = f"no Service named {source.name} has EndpointSlices in {source.namespace}"
        return Listing([], _GRACE_SECONDS, problem, orphans)
    filled = [each for each in slices if each.endpoints]
    endpoints = [endpoint for each in filled for endpoint in _endpoints(source, each)]
    if filled and not endpoints:
        ports = {f"{name} {port}".strip() for each in filled for name, port in _ports(each).items()}
        problem = f"has no port {source.port}" if source.port else "needs a :PORT after its name"
        offered = ", ".join(sorted(ports)) or "none"
        raise DiscoveryError(f"the Service {problem}; its pods' ports are: {offered}")
    return Listing(endpoints, _GRACE_SECONDS, None, orphans)


def _endpoints(source: Source, piece: Slice) -> Iterator[Endpoint]:
    # A named port can have another number on each pod, and so in each slice.
    if (port := _choose(source.port, _ports(piece))) is None:
        return
    for endpoint in piece.endpoints or ():
        # Further addresses have no defined meaning.
        url, pod = source.url(endpoint.addresses[0], port), endpoint.target_ref
        if not _PLAIN_NAME.fullmatch(name := pod.name or endpoint.hostname):
            name = source.name_for(url)
        ready, terminating = endpoint.conditions.ready, endpoint.conditions.terminating
        yield Endpoint(url, name, pod.uid, ready is not False, bool(terminating))


def _ports(piece: Slice) -> dict[str, int]:
    return {
        p.name or "": p.port for p in piece.ports or () if p.port and p.protocol in ("TCP", None)
    }


def _choose(wanted: str | None, ports: dict[str, int]) -> int | None:
    if wanted is None:
        return next(iter(ports.values())) if len(ports) == 1 else ports.get(_USUAL_PORT)
    # A headless Service need not declare any port.
    if wanted.isdigit() and (not ports or int(wanted) in ports.values()):
        return int(wanted)
    return ports.get(wanted)
