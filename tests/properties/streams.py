"""Each API's stream, as the simulated worker writes it."""

from warmroute.api import Api
from warmroute_bench.worker import WorkerConfig
from warmroute_bench.worker.jobs import Frontend
from warmroute_bench.worker.replies import REPLIES

PROMPT_TOKENS, CACHED_TOKENS = 200, 128


class Streams:
    def __init__(self, tokenizer):
        self._frontend = Frontend(tokenizer, WorkerConfig(), 1000)

    def events(self, api, pieces):
        options = {"stream": True, "stream_options": {"include_usage": True}}
        options["max_tokens"] = len(pieces)
        job = self._frontend.job(Api.COMPLETIONS, {"prompt": [7] * PROMPT_TOKENS, **options})
        job.pieces, job.cached_tokens = pieces, CACHED_TOKENS
        reply = REPLIES[api](job, WorkerConfig())
        reply.id, reply.created = "made", 0
        tokens = map(reply.token, range(len(pieces)))
        stream = b"".join([reply.accepted(), reply.opening(), *tokens, reply.closing()])
        return [event + b"\n\n" for event in stream.split(b"\n\n")[:-1]]
