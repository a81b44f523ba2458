"""Examines all workers and prints the findings."""

import asyncio
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing

import msgspec

from warmroute.discovery.source import parse_source
from warmroute.doctor.checks import Examination, Finding, Verdict
from warmroute.doctor.sources import check_source
from warmroute.fleet.client import WorkerClient, open_session
from warmroute.index.sockets import EventSockets
from warmroute.settings import Settings, reveal
from warmroute.tls import worker_context

_POOL_CONFIG = {
    "kv_connector": "OffloadingConnector",
    "kv_role": "kv_both",
    "kv_load_failure_policy": "recompute",
    "kv_connector_extra_config": {
        "spec_name": "PoolSpec",
        "spec_module_path": "warmroute_pool.spec",
        "cpu_bytes_to_use": 32 << 30,
        "self_describing_kv_events": True,
        "secondary_tiers": [
            {"type": "ValkeyTier", "module_path": "warmroute_pool.tier", "url": "redis://POOL:6379"}
        ],
    },
}
_POOL_ADVICE = (
    "Optional: for a shared pool, install warmroute-pool beside vLLM and add the flags below.\n"
    "POOL is a Valkey for this use alone. cpu_bytes_to_use is host memory, taken from /dev/shm,\n"
    "and must hold the KV of the longest prompts in flight.\n"
    "    --shutdown-timeout 10 \\\n"
    f"    --kv-transfer-config {shlex.quote(msgspec.json.encode(_POOL_CONFIG).decode())}\n"
)


async def run_doctor(settings: Settings) -> bool:
    """Whether nothing is missing."""
    key = reveal(settings.worker_api_key)
    trust = worker_context(settings)
    sources = [parse_source(text) for text in settings.discover]
    looks = await asyncio.gather(*map(check_source, sources))
    trust.expect(zip(sources, (found for found, _ in looks), strict=True))
    titles = {e.url: f"{e.name} ({e.url})" for found, _ in looks for e in found}
    titles |= {url: url for url in settings.workers}
    with closing(EventSockets()) as sockets:
        async with open_session(trust) as session:
            exams = [
                Examination(WorkerClient(session, url, key), sockets, settings.tokenizer)
                for url in titles
            ]
            results = await asyncio.gather(*map(_collect, exams))
    sections = dict(zip(settings.discover, (findings for _, findings in looks), strict=True))
    sections |= zip(titles.values(), results, strict=True)
    if together := list(_compare(exams)):
        sections["All workers"] = together
    for title, findings in sections.items():
        print(title)
        for finding in findings:
            print(f"  {finding.verdict:8} {finding.text}")
        if flags := {f.flag.split()[0]: f.flag for f in findings if f.flag}:
            print("  Add to its `vllm serve` command:\n    " + " \\\n    ".join(flags.values()))
        print()
    if any(exam.models and exam.metrics.pool_kind is None for exam in exams):
        print(_POOL_ADVICE)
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
    pools = {(e.models.default, e.metrics.tiers.pool_id) for e in exams if e.models}
    for model, count in Counter(model for model, pool in pools if pool is not None).items():
        if count > 1:
            text = f"the workers of {model} form {count} pools: store, weights or layout differ"
            yield Finding(Verdict.NOTE, text)
    streams = Counter((s.endpoint, s.topic) for e in exams for s in e.sources if s.names_host)
    for (endpoint, _), workers in streams.items():
        if workers > 1:
            text = f'{workers} workers send events to {endpoint}; give each its own "topic"'
            yield Finding(Verdict.FAILED, text)
