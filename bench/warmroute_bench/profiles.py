"""How fast a model runs on given hardware. Times are in seconds.

The figures are fitted or derived from other projects' published measurements, and the power
figures are modelling constants: see docs/simulated-worker.md.
"""

import math
from codecs import BOM_UTF8
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from warmroute.settings import SettingsError


@dataclass(frozen=True, slots=True)
class Profile:
    name: str
    prefill_base: float
    prefill_per_token: float
    prefill_per_pair: float  # Attention: each new token against each token before it.
    decode_base: float
    decode_per_held_token: float
    capacity_tokens: int
    kv_bytes_per_token: int
    gpus: int = 1
    host_bytes_per_second: float = 25e9  # Host memory to one GPU.
    idle_watts: float = 75.0  # Power is per GPU.
    prefill_watts: float = 700.0
    decode_watts: float = 380.0

    def __post_init__(self) -> None:
        needed = ("decode_base", "capacity_tokens", "kv_bytes_per_token", "gpus")
        for name, value in asdict(self).items():
            if name != "name" and not 0 <= value < math.inf:
                raise ValueError(f"{name} cannot be {value}")
            if not value and name in (*needed, "host_bytes_per_second"):
                raise ValueError(f"{name} must be above 0")

    def chunk_time(self, tokens: int, earlier: int) -> float:
        """What prefilling `tokens` after `earlier` ones adds to a step."""
        return tokens * (self.prefill_per_token + self.prefill_per_pair * (earlier + tokens / 2))

    def decode_time(self, requests: int, held: int, steps: int = 1) -> float:
        """Consecutive steps of a batch that starts with `held` tokens and only decodes."""
        token_reads = steps * held + requests * steps * (steps - 1) / 2
        return steps * self.decode_base + token_reads * self.decode_per_held_token


PROFILES = {
    profile.name: profile
    for profile in (
        Profile(
            name="8b-h200",
            prefill_base=18e-3,
            prefill_per_token=14.7e-6,
            prefill_per_pair=0.86e-9,
            decode_base=4.7e-3,
            decode_per_held_token=33e-9,
            capacity_tokens=945_029,
            kv_bytes_per_token=131_072,
        ),
        Profile(
            name="32b-2xh100",
            prefill_base=0.0,
            prefill_per_token=1 / 15_928,
            prefill_per_pair=2e-9,
            decode_base=12e-3,
            decode_per_held_token=49e-9,
            capacity_tokens=307_328,
            kv_bytes_per_token=262_144,
            gpus=2,
        ),
    )
}


def load_profile(name: str) -> Profile:
    """A built-in profile, or a file as `warmroute bench fit` writes it."""
    if name in PROFILES:
        return PROFILES[name]
    try:
        return msgspec.json.decode(Path(name).read_bytes().removeprefix(BOM_UTF8), type=Profile)
    except OSError:
        choices = ", ".join(PROFILES)
        raise SettingsError(f"--profile: {name!r} is no file and none of {choices}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SettingsError(f"--profile: {name}: {error}") from None
