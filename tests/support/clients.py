"""Each API through its official client, streamed and not. All return (text, cached tokens)."""

from contextlib import asynccontextmanager

import anthropic
import openai

MAX_TOKENS = 4


class Clients:
    def __init__(self, openai_client, anthropic_client, model):
        self.openai = openai_client
        self.anthropic = anthropic_client
        self.model = model

    async def chat(self, prompt, stream):
        request = {
            "model": self.model,
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": MAX_TOKENS,
            "extra_body": {"min_tokens": MAX_TOKENS},
        }
        return await self._choices(
            self.openai.chat.completions.create,
            request,
            stream,
            lambda choice: (choice.delta if stream else choice.message).content,
        )

    async def completions(self, prompt, stream):
        request = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": MAX_TOKENS,
            "extra_body": {"min_tokens": MAX_TOKENS},
        }
        return await self._choices(
            self.openai.completions.create, request, stream, lambda c: c.text
        )

    async def responses(self, prompt, stream):
        request = {"model": self.model, "input": prompt, "max_output_tokens": MAX_TOKENS}
        reply = await self.openai.responses.create(
            **request, stream=stream, extra_body={"min_tokens": MAX_TOKENS}
        )
        if stream:
            reply = [event async for event in reply][-1].response
        return reply.output_text, reply.usage.input_tokens_details.cached_tokens

    async def messages(self, prompt, stream):
        request = {
            "model": self.model,
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": MAX_TOKENS,
            "extra_body": {"min_tokens": MAX_TOKENS},
        }
        if stream:
            async with self.anthropic.messages.stream(**request) as events:
                reply = await events.get_final_message()
        else:
            reply = await self.anthropic.messages.create(**request)
        return reply.content[0].text, reply.usage.cache_read_input_tokens

    async def _choices(self, create, request, stream, text_of):
        if stream:
            events = await create(**request, stream=True, stream_options={"include_usage": True})
            chunks = [chunk async for chunk in events]
        else:
            chunks = [await create(**request)]
        text = "".join(text_of(choice) or "" for chunk in chunks for choice in chunk.choices)
        return text, chunks[-1].usage.prompt_tokens_details.cached_tokens


@asynccontextmanager
async def official_clients(url, model, api_key="unused"):
    options = {"api_key": api_key, "max_retries": 0}
    async with (
        openai.AsyncOpenAI(base_url=f"{url}/v1", **options) as openai_client,
        anthropic.AsyncAnthropic(base_url=url, **options) as anthropic_client,
    ):
        yield Clients(openai_client, anthropic_client, model)
