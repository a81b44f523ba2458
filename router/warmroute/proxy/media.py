"""Keeps tenants' media apart.

vLLM caches a processed image under the `uuid` that the client gives it, whatever the salt, and
then accepts that uuid without the image.
"""

from typing import Any

from warmroute.api import Body
from warmroute.prompt.memo import Memo, fold
from warmroute.tenants import Tenant


def own_media_names(body: Body, tenant: Tenant, memo: Memo) -> Body:
    """The top-level fields that change when each content part gets a uuid of the tenant's own."""
    changed = {}
    for name in ("messages", "input"):
        if type(items := body.get(name)) is list:
            renamed, found = fold(items, _add_item, memo, tenant)
            if found:
                changed[name] = renamed
    return changed


def _add_item(item: Any, items: list[Any], found: set[str], tenant: Tenant) -> None:
    if type(item) is list:
        # A batch of embeddings is a list of conversations.
        conversation: list[Any] = []
        for message in item:
            _add_item(message, conversation, found, tenant)
        item = conversation
    for name in ("content", "output") if type(item) is dict else ():
        if type(parts := item.get(name)) is list and any(map(_is_named, parts)):
            found.add(name)
            item = item | {name: [_renamed(part, tenant) for part in parts]}
    items.append(item)


def _is_named(part: Any) -> bool:
    return type(part) is dict and part.get("uuid") is not None


def _renamed(part: Any, tenant: Tenant) -> Any:
    return part | {"uuid": tenant.salt(f"media {part['uuid']}")} if _is_named(part) else part
