"""The workers that one call may go to. It is asked anew each time, since the fleet changes."""

from collections.abc import Sequence

from warmroute.fleet.worker import Health, Worker, usable

# A request that crashes engines must not be offered to the whole fleet.
MAX_FAILURES = 3


class Candidates:
    def __init__(self, fleet: Sequence[Worker], model: str) -> None:
        self.fleet = fleet
        self._pinned: Worker | None = None
        self.context_tokens = 0
        self.tried: set[Worker] = set()
        self.failures = 0
        self._model = model
        # At arrival, whatever their health, so that an outage is not mistaken for an unknown model.
        self.serving = self._serving()

    def _serving(self) -> list[Worker]:
        model = self._model
        return [w for w in self.fleet if w.reader and w.models and model in w.models.cards]

    def pin(self, worker: Worker) -> None:
        """To the worker that stores the response which the call is about."""
        self._pinned, self.serving = worker, [worker]

    def open(self) -> list[Worker]:
        workers = [w for w in self.fleet if w is self._pinned] if self._pinned else self._serving()
        # If the call fits none, any of them can refuse it.
        tokens = self.context_tokens
        untried = [w for w in workers if w.models and w.models.max_tokens >= tokens] or workers
        if self.tried:
            untried = [worker for worker in untried if worker not in self.tried]
        if self._pinned:
            # No other can take over, so a drain does not close it.
            return [worker for worker in untried if worker.health is not Health.DOWN]
        workers = usable(untried)
        # Broken workers look idle, so after a failure those that answer come first.
        if self.failures:
            workers = [worker for worker in workers if not worker.failures] or workers
        if self.failures == MAX_FAILURES - 1:
            workers = [worker for worker in workers if worker.progress] or workers
        return workers
