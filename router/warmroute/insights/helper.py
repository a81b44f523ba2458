"""A child process for work on very large bodies.

Parsing megabytes, and collecting the garbage after, are single calls that keep the GIL. In a thread
they would stop every stream. The child starts when it is first needed and ends with its input.
"""

import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar, TypeVarTuple

import msgspec

from warmroute.prompt.encoder import Encoder
from warmroute.prompt.errors import TokenizerError

# Of all the bodies together. Commas stand for the number of objects.
HEAVY_BYTES = 3 << 20
HEAVY_COMMAS = 60_000
_IDLE_SECONDS = 60.0
_CHILD = f"from {__name__} import serve; serve()"

Args = TypeVarTuple("Args")
Result = TypeVar("Result")


class HelperError(Exception):
    pass


def is_heavy(bodies: Sequence[bytes]) -> bool:
    size = sum(map(len, bodies))
    return size > HEAVY_BYTES or sum([body.count(b",") for body in bodies]) > HEAVY_COMMAS


class Helper:
    """Its methods block. Only `stop` may be called while another is running."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._used_at = 0.0

    def run(self, bodies: Sequence[bytes], work: Callable[[*Args], Result], *args: *Args) -> Result:
        """Calls `work`, which parses these bodies: in the child if they are heavy, else here."""
        if not is_heavy(bodies):
            return work(*args)
        if self._child is None or self._child.poll() is not None:
            self.stop()
            # A session of its own keeps Ctrl-C from it.
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        child = self._child
        assert child.stdin and child.stdout
        try:
            # Large strings of bytes go straight to the pipe, with no copy and without the GIL.
            _Pickler(child.stdin).dump((work, args))
            child.stdin.flush()
            result: Result | HelperError = pickle.load(child.stdout)
        except BaseException:
            self.stop()
            raise
        self._used_at = time.monotonic()
        if isinstance(result, HelperError):
            raise result
        return result

    def is_idle(self, now: float) -> bool:
        return self._child is not None and now - self._used_at > _IDLE_SECONDS

    def stop(self) -> None:
        child, self._child = self._child, None
        if child:
            with suppress(BrokenPipeError), child:
                child.kill()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Encoder):
            return _load_encoder, (msgspec.json.encode(value.origin),)
        return NotImplemented


@lru_cache(4)
def _load_encoder(origin: bytes) -> Encoder | None:
    with suppress(TokenizerError):
        return Encoder.load(*msgspec.json.decode(origin))
    return None


def serve() -> None:
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            pickle.dump(_outcome(*pickle.load(sys.stdin.buffer)), answers)
            answers.flush()


def _outcome(work: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    try:
        return work(*args)
    except Exception:  # A traceback may quote the prompt.
        return HelperError()
