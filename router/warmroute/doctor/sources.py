"""Looks once at a source of workers."""

from warmroute.discovery.members import Members
from warmroute.discovery.scout import look_once
from warmroute.discovery.source import DiscoveryError, Endpoint, Source
from warmroute.doctor.checks import Finding, Verdict


async def check_source(source: Source) -> tuple[list[Endpoint], list[Finding]]:
    """The workers that the router would use now, and what there is to say of the source."""
    try:
        listing = await look_once(source)
    except DiscoveryError as error:
        return [], [Finding(Verdict.FAILED, str(error))]
    members = Members()
    members.update(listing, 0)
    names = {endpoint.name for endpoint in members.current(0)}
    findings = [
        Finding(Verdict.OK, f"found {', '.join(sorted(names))}")
        if names
        else Finding(Verdict.FAILED, listing.problem or "no worker is ready")
    ]
    for name, going in {e.name: e.terminating for e in listing.endpoints}.items():
        if name not in names:
            state = "terminating" if going else "not ready"
            findings.append(Finding(Verdict.NOTE, f"{name} is {state}, so it is not checked"))
    return members.current(0), findings
