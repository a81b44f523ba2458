"""A server to measure, and what one small request shows about it."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from warmroute.api import Api, Body
from warmroute.fleet.client import WorkerClient, WorkerError, open_session
from warmroute.settings import SettingsError
from warmroute_bench.results import Record
from warmroute_bench.traffic.client import Client
from warmroute_bench.traffic.dialects import DIALECTS

log = logging.getLogger(__name__)

# Words are not quite tokens, and a template adds some of its own.
_USABLE_CONTEXT, _TEMPLATE_TOKENS = 0.97, 64


@dataclass(frozen=True, slots=True)
class Endpoint:
    url: str
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    session_header: str | None = None  # Names each request's conversation.
    max_context: float = math.inf
    ignore_eos: bool = True

    def client(self) -> Client:
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return Client(self.url, headers)

    def headers(self, conversation: str) -> Mapping[str, str]:
        return {self.session_header: conversation} if self.session_header else {}

    def body(self, messages: list[Body], output_tokens: int) -> Body:
        body = DIALECTS[Api.CHAT].body("", messages, output_tokens, stream=True)
        body |= {"model": self.model, "stream": True, "temperature": 0}
        return body | {"ignore_eos": True} if self.ignore_eos else body

    async def checked(self) -> Self:
        """With its model and limits filled in. Raises unless it answers a chat."""
        described = await self._described()
        record = await described._greet()
        if record.status in (400, 422):
            described = replace(described, ignore_eos=False)
            if not (record := await described._greet()).error:
                log.warning("%s refuses ignore_eos, so its replies may end early", self.url)
        if record.error:
            raise SettingsError(f"{self.url}: {record.error}")
        return described

    async def _described(self) -> Self:
        async with open_session() as session:
            try:
                models = await WorkerClient(session, self.url, self.api_key).models()
            except WorkerError:
                if self.model:
                    return self
                # A request names the fault, be it the address, the key or the model.
                problem = (await self._greet()).error or "it lists no models; pass --model"
                raise SettingsError(f"{self.url}: {problem}") from None
        model = self.model or models.default
        limit = models.cards.get(model, {}).get("max_model_len") or models.max_tokens
        return replace(self, model=model, max_context=limit * _USABLE_CONTEXT - _TEMPLATE_TOKENS)

    async def _greet(self) -> Record:
        async with self.client() as client:
            body = self.body([{"role": "user", "content": "Hello"}], 2)
            await client.send(Api.CHAT, body, record := Record(client.now))
        return record
