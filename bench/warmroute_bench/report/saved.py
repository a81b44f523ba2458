"""A sweep's results as one document, which is also its JSON."""

from codecs import BOM_UTF8
from pathlib import Path
from typing import Self

import msgspec

from warmroute.settings import SettingsError
from warmroute_bench.options import Statistic
from warmroute_bench.report.curves import Sustained, group
from warmroute_bench.results import Result


class Target(msgspec.Struct, frozen=True):
    seconds: float
    statistic: Statistic
    sustained: list[Sustained]

    def heading(self) -> str:
        return f"Load sustained with {self.statistic} TTFT within {self.seconds:g} s"


class Report(msgspec.Struct, frozen=True, omit_defaults=True):
    results: list[Result]
    ttft_target: Target | None = None

    @classmethod
    def of(
        cls, results: list[Result], seconds: float | None = None, statistic: Statistic = "p90"
    ) -> Self:
        if seconds is None:
            return cls(results)
        sustained = [
            curves.sustained(policy, seconds, statistic)
            for curves in group(results)
            for policy in curves.policies
        ]
        return cls(results, Target(seconds, statistic, sustained))

    def as_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode()


def read_results(path: Path) -> Report:
    try:
        return msgspec.json.decode(path.read_bytes().removeprefix(BOM_UTF8), type=Report)
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SettingsError(f"{path} is not what `bench --json` prints: {error}") from None
