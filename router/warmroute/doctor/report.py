"""Examines all workers and prints the findings."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing

from warmroute.doctor.checks import Examination, Finding, Verdict
from warmroute.fleet.client import WorkerClient, open_session
from warmroute.index.sockets import EventSockets
from warmroute.settings import Settings


async def run_doctor(settings: Settings) -> bool:
    """Whether nothing is missing."""
    key = settings.worker_api_key.get_secret_value() if settings.worker_api_key else None
    with closing(EventSockets()) as sockets:
        async with open_session() as session:
            exams = [
                Examination(WorkerClient(session, url, key), sockets, settings.tokenizer)
                for url in settings.workers
            ]
            results = await asyncio.gather(*map(_collect, exams))
    sections = dict(zip(settings.workers, results, strict=True))
    if together := list(_compare(exams)):
        sections["All workers"] = together
    for title, findings in sections.items():
        print(title)
        for finding in findings:
            print(f"  {finding.verdict:8} {finding.text}")
        if flags := {f.flag.split()[0]: f.flag for f in findings if f.flag}:
            print("  Add to its `vllm serve` command:\n    " + " \\\n    ".join(flags.values()))
        print()
    verdicts = Counter(finding.verdict for findings in sections.values() for finding in findings)
    problems = verdicts[Verdict.MISSING] + verdicts[Verdict.FAILED]
    print(f"{problems} to fix." if problems else "Nothing is missing.")
    return not problems


async def _collect(exam: Examination) -> list[Finding]:
    return [finding async for finding in exam.findings()]


def _compare(exams: Sequence[Examination]) -> Iterator[Finding]:
    ways: dict[str, set[str]] = {}
    for exam in exams:
        if exam.models and exam.fingerprint:
            digest = str(exam.fingerprint.get("render_fingerprint")).partition(":vllm")[0]
            ways.setdefault(exam.models.default, set()).add(digest)
    for model, digests in ways.items():
        if len(digests) > 1:
            text = f"the workers of {model} differ in tokenizer, template or render flags"
            yield Finding(Verdict.FAILED, text)
    streams = Counter((s.endpoint, s.topic) for e in exams for s in e.sources if s.names_host)
    for (endpoint, _), workers in streams.items():
        if workers > 1:
            text = f'{workers} workers send events to {endpoint}; give each its own "topic"'
            yield Finding(Verdict.FAILED, text)
