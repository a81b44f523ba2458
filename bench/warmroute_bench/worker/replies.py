"""A job's reply in each API's own shape, whole or as server-sent events."""

import secrets
import time
from abc import ABC, abstractmethod
from itertools import count

import msgspec

from warmroute.api import Api, Body
from warmroute_bench.worker.config import WorkerConfig
from warmroute_bench.worker.jobs import Job


def _data(payload: Body) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(payload)


def _event(kind: str, **fields: object) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), _data({"type": kind, **fields}))


class Reply(ABC):
    """A stream is `accepted`, then after prefill `opening`, each `token`, and `closing`."""

    id_prefix = "chatcmpl-"

    def __init__(self, job: Job, config: WorkerConfig) -> None:
        self.job = job
        self.config = config
        self.id = self.id_prefix + secrets.token_hex(8)
        self.created = int(time.time())
        self.text = "".join(job.pieces)

    @property
    def cached(self) -> int:
        return self.job.cached_tokens or 0

    @property
    def written(self) -> int:
        """Prompt tokens that this request added to the cache."""
        blocks = min(self.job.prompt_tokens // self.config.block_size, len(self.job.keys))
        return blocks * self.config.block_size - self.cached

    def accepted(self) -> bytes:
        return b""

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def token(self, index: int) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def whole(self) -> Body: ...


class CompletionReply(Reply):
    id_prefix = "cmpl-"
    whole_kind = chunk_kind = "text_completion"

    def token(self, index: int) -> bytes:
        last = index == self.job.output_tokens - 1
        return _data(self._envelope(self.chunk_kind, self._delta(self.job.pieces[index]), last))

    def closing(self) -> bytes:
        done = b"data: [DONE]\n\n"
        options = self.job.options.stream_options
        if not (options and options.include_usage):
            return done
        chunk = self._envelope(self.chunk_kind, {}, last=True)
        return _data({**chunk, "choices": [], "usage": self._usage()}) + done

    def whole(self) -> Body:
        body = self._envelope(self.whole_kind, self._content(), last=True)
        return {**body, "usage": self._usage()}

    def _delta(self, text: str) -> Body:
        return {"text": text}

    def _content(self) -> Body:
        return {"text": self.text}

    def _details(self) -> Body:
        return {"cached_tokens": self.cached}

    def _envelope(self, kind: str, content: Body, last: bool) -> Body:
        reason = "length" if self.job.cut_short else "stop"
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.job.model,
            "choices": [
                {"index": 0, **content, "logprobs": None, "finish_reason": reason if last else None}
            ],
        }

    def _usage(self) -> Body:
        job = self.job
        return {
            "prompt_tokens": job.prompt_tokens,
            "total_tokens": job.prompt_tokens + job.output_tokens,
            "completion_tokens": job.output_tokens,
            "prompt_tokens_details": self._details() if self.config.usage_details else None,
        }


class ChatReply(CompletionReply):
    id_prefix = "chatcmpl-"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def opening(self) -> bytes:
        role = {"delta": {"role": "assistant", "content": ""}}
        return _data(self._envelope(self.chunk_kind, role, last=False))

    def _delta(self, text: str) -> Body:
        return {"delta": {"content": text}}

    def _content(self) -> Body:
        return {"message": {"role": "assistant", "content": self.text, "refusal": None}}

    def _details(self) -> Body:
        return {"cached_tokens": self.cached, "created_cache_tokens": self.written}


class MessagesReply(Reply):
    def opening(self) -> bytes:
        message = self.whole()
        message.update(content=[], stop_reason=None, usage=self._usage(0))
        return _event("message_start", message=message) + _event(
            "content_block_start", content_block={"type": "text", "text": ""}, index=0
        )

    def token(self, index: int) -> bytes:
        delta = {"type": "text_delta", "text": self.job.pieces[index]}
        return _event("content_block_delta", delta=delta, index=0)

    def closing(self) -> bytes:
        return (
            _event("content_block_stop", index=0)
            + _event("message_delta", delta=self._stop(), usage=self._usage(self.job.output_tokens))
            + _event("message_stop")
        )

    def whole(self) -> Body:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": self.text}],
            "model": self.job.model,
            **self._stop(),
            "usage": self._usage(self.job.output_tokens),
        }

    def _stop(self) -> Body:
        return {"stop_reason": "max_tokens", "stop_sequence": None}

    def _usage(self, output_tokens: int) -> Body:
        if not self.config.usage_details:
            return {"input_tokens": self.job.prompt_tokens, "output_tokens": output_tokens}
        return {
            "input_tokens": self.job.prompt_tokens - self.cached - self.written,
            "output_tokens": output_tokens,
            "cache_creation_input_tokens": self.written,
            "cache_read_input_tokens": self.cached,
        }


class ResponsesReply(Reply):
    id_prefix = "resp_"

    def __init__(self, job: Job, config: WorkerConfig) -> None:
        super().__init__(job, config)
        self._status = "incomplete" if job.cut_short else "completed"
        self._item_id = "msg_" + secrets.token_hex(8)
        self._place = {"item_id": self._item_id, "output_index": 0, "content_index": 0}
        self._sequence = count()

    def accepted(self) -> bytes:
        response = self._in_progress()
        return self._next("created", response=response) + self._next(
            "in_progress", response=response
        )

    def opening(self) -> bytes:
        item = {**self._item(), "content": [], "status": "in_progress"}
        return self._next("output_item.added", item=item, output_index=0) + self._next(
            "content_part.added", part=self._part(""), **self._place
        )

    def token(self, index: int) -> bytes:
        piece = self.job.pieces[index]
        return self._next("output_text.delta", delta=piece, logprobs=[], **self._place)

    def closing(self) -> bytes:
        return (
            self._next("output_text.done", text=self.text, logprobs=[], **self._place)
            + self._next("content_part.done", part=self._part(self.text), **self._place)
            + self._next("output_item.done", item=self._item(), output_index=0)
            + self._next(self._status, response=self.whole())
        )

    def whole(self) -> Body:
        job = self.job
        return {
            **self._in_progress(),
            "status": self._status,
            "incomplete_details": {"reason": "max_output_tokens"} if job.cut_short else None,
            "output": [self._item()],
            "usage": {
                "input_tokens": job.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": self.cached,
                    "cache_write_tokens": self.written,
                },
                "output_tokens": job.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": job.prompt_tokens + job.output_tokens,
            },
        }

    def _next(self, kind: str, **fields: object) -> bytes:
        return _event(f"response.{kind}", sequence_number=next(self._sequence), **fields)

    def _in_progress(self) -> Body:
        return {
            "id": self.id,
            "created_at": self.created,
            "incomplete_details": None,
            "model": self.job.model,
            "object": "response",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "none",
            "tools": [],
            "max_output_tokens": self.job.options.max_output_tokens,
            "previous_response_id": self.job.options.previous_response_id,
            "status": "in_progress",
            "usage": None,
        }

    def _item(self) -> Body:
        return {
            "id": self._item_id,
            "content": [self._part(self.text)],
            "role": "assistant",
            "status": self._status,
            "type": "message",
        }

    @staticmethod
    def _part(text: str) -> Body:
        return {"annotations": [], "text": text, "type": "output_text", "logprobs": None}


REPLIES: dict[Api, type[Reply]] = {
    Api.CHAT: ChatReply,
    Api.COMPLETIONS: CompletionReply,
    Api.MESSAGES: MessagesReply,
    Api.RESPONSES: ResponsesReply,
}
