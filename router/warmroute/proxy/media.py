"""Keeps tenants' media apart.

vLLM caches a processed image under the `uuid` that the client gives it, whatever the salt, and
then accepts that uuid without the image.
"""

from warmroute.api import Body
from warmroute.prompt.dialect import objects
from warmroute.tenants import Tenant


def own_media_names(body: Body, tenant: Tenant) -> Body:
    """Rewrites each content part's uuid in place. Returns the top-level fields that changed."""
    changed = {}
    for name in ("messages", "input"):
        for item in objects(body.get(name)):
            for part in objects(item.get("content")) + objects(item.get("output")):
                if part.get("uuid") is not None:
                    part["uuid"] = tenant.salt(f"media {part['uuid']}")
                    changed[name] = body[name]
    return changed
