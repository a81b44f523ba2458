"""A limit on retries, so that a fleet that is refusing work is not offered three times as much."""

_SHARE_OF_REQUESTS = 0.2
_PER_SECOND = 5.0
_MOST = 100.0


class RetryBudget:
    def __init__(self) -> None:
        self._left = _MOST
        self._at = 0.0

    def earn(self) -> None:
        self._left = min(self._left + _SHARE_OF_REQUESTS, _MOST)

    def spend(self, now: float) -> bool:
        self._left = min(self._left + (now - self._at) * _PER_SECOND, _MOST)
        self._at = now
        if self._left < 1:
            return False
        self._left -= 1
        return True
