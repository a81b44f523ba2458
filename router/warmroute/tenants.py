"""Who a request is from, and what that tenant may do. No I/O: the clock is passed in."""

import hashlib
import hmac
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from warmroute.settings import Settings, TenantSettings, reveal

# vLLM's `priority`, where lower runs first.
PRIORITIES = {"high": -1, "normal": 0, "low": 1}
# A tenant may spend this many seconds' allowance at once.
_BURST_SECONDS = 10


class OverLimit(Exception):
    def __init__(self, message: str, retry_seconds: float) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


@dataclass(slots=True, eq=False)
class Tenant:
    name: str
    limits: TenantSettings
    secret: bytes = field(repr=False)
    requests: int = 0
    in_flight: int = 0
    # Its requests on other replicas.
    elsewhere: int = 0
    # When the requests made so far will have been paid for, at the allowed rate.
    paid_at: float = 0.0

    @property
    def priority(self) -> int:
        return PRIORITIES[self.limits.priority]

    @property
    def limited(self) -> bool:
        return bool(self.limits.requests_per_minute or self.limits.max_concurrent)

    def salt(self, own: str | None) -> str:
        """No other tenant can arrive at this salt, whatever salt of its own it sends."""
        return hmac.new(
            self.secret, b"" if own is None else b":" + own.encode(), "sha256"
        ).hexdigest()

    def charge(self, requests: int, now: float) -> None:
        if rate := self.limits.requests_per_minute:
            self.paid_at = max(self.paid_at, now) + requests * 60 / rate

    @contextmanager
    def request(self, now: float) -> Iterator[None]:
        most, rate = self.limits.max_concurrent, self.limits.requests_per_minute
        if most and self.in_flight + self.elsewhere >= most:
            raise OverLimit(f"{most} of your requests are in flight, the most allowed", 1)
        if rate and (wait := self.paid_at - now - _BURST_SECONDS) > 0:
            raise OverLimit(f"you are past your limit of {rate:g} requests a minute", wait)
        self.charge(1, now)
        self.requests += 1
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1


class Tenants:
    """With no keys configured there are no tenants, and anyone may send requests."""

    def __init__(self, settings: Settings) -> None:
        self.by_name: dict[str, Tenant] = {}
        self._by_digest: dict[bytes, Tenant] = {}
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """Tenants that remain keep their counts."""
        listed = {
            f"key-{_digest(key.get_secret_value()).hex()[:12]}": key for key in settings.api_keys
        }
        groups: Mapping[str, TenantSettings] = {
            **{name: TenantSettings(keys=[key]) for name, key in listed.items()},
            **settings.tenants,
        }
        known, self.by_name, self._by_digest = self.by_name, {}, {}
        for name, group in groups.items():
            # Replicas share their configuration, so a tenant's first key can serve as the secret.
            seed = reveal(settings.salt_secret) or group.keys[0].get_secret_value()
            secret = hmac.digest(seed.encode(), b"cache salt of " + name.encode(), "sha256")
            limits = group.with_defaults(settings)
            tenant = self.by_name[name] = known.get(name) or Tenant(name, limits, secret)
            if tenant.limits.requests_per_minute != limits.requests_per_minute:
                tenant.paid_at = 0.0
            tenant.limits, tenant.secret = limits, secret
            for key in group.keys:
                self._by_digest[_digest(key.get_secret_value())] = tenant

    def owner(self, key: str) -> Tenant | None:
        """Digests are compared, so the time taken says nothing about any key."""
        return self._by_digest.get(_digest(key))


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
