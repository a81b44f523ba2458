"""From a request body to exactly the tokens that vLLM would make of it, without asking vLLM."""

import re
from typing import Self

from warmroute.api import Api, Body
from warmroute.prompt import completions
from warmroute.prompt.errors import TokenizerError, Unsupported
from warmroute.prompt.files import read_model_files
from warmroute.prompt.memo import Memo
from warmroute.prompt.prompt import Prompt
from warmroute.prompt.renderer import Rendered, Renderer
from warmroute.prompt.segments import Segmenter, Split

# Bodies are not validated first, which would cost as much as rendering them.
MALFORMED = (AttributeError, LookupError, TypeError, ValueError, RecursionError)


class Encoder:
    """Synchronous and thread-safe. `encode` is `render`, `split` and `tokenize`."""

    def __init__(
        self, renderer: Renderer, segmenter: Segmenter, code_renderer: str, origin: tuple[str, Body]
    ) -> None:
        self.renderer = renderer
        self.segmenter = segmenter
        self.code_renderer = code_renderer
        # The arguments of `load`, with which another process can get the same encoder.
        self.origin = origin

    @classmethod
    def load(cls, source: str, fingerprint: Body | None = None) -> Self:
        """Read a folder or a Hub id, blocking. `fingerprint` is a worker's render fingerprint."""
        fingerprint = fingerprint or {}
        try:
            files = read_model_files(source)
            flags = (fingerprint.get("manifest") or {}).get("flags") or {}
            tag = re.search(r";renderer=(\w+)", fingerprint.get("render_fingerprint") or "")
            renderer = Renderer(files.templates, files.special_tokens, flags)
            sources = [template.source for template in renderer.templates.values()]
            segmenter = Segmenter(
                files.tokenizer, "\n".join([*sources, *files.special_tokens.values()])
            )
        except Exception as error:  # The Hub client and tokenizers share no narrower class.
            raise TokenizerError(f"cannot load the tokenizer of {source!r}: {error}") from error
        code_renderer = tag[1] if tag and tag[1] != "hf" else ""
        return cls(renderer, segmenter, code_renderer, (source, fingerprint))

    def encode(self, api: Api, body: Body, memo: Memo | None = None) -> Prompt:
        """Raises `Unsupported` for a request that it cannot render exactly."""
        if api is Api.COMPLETIONS and not isinstance(prompt := completions.convert(body), str):
            return prompt
        memo = memo or Memo()
        return self.tokenize(self.split(self.render(api, body, memo), 0, memo), memo)

    def render(self, api: Api, body: Body, memo: Memo | None = None) -> Rendered:
        try:
            if api is Api.COMPLETIONS:
                if not isinstance(text := completions.convert(body), str):
                    raise Unsupported("the prompt is token ids, not text")
                return Rendered(text.encode(), bool(body.get("add_special_tokens", True)))
            if self.code_renderer:
                raise Unsupported(f"vLLM renders this model in code ({self.code_renderer})")
            add_special_tokens = api is Api.CHAT and bool(body.get("add_special_tokens"))
            conversation = self.renderer.convert(api, body, memo)
            return self.renderer.render(conversation, add_special_tokens, memo)
        except MALFORMED as error:
            raise Unsupported(f"the request is malformed: {error!r}") from error

    def remembers(self, memo: Memo) -> bool:
        """Whether it tokenized the turn that the memo is from."""
        return self.segmenter in memo.notes

    def split(self, rendered: Rendered, scope: int, memo: Memo) -> Split:
        return self.segmenter.split(rendered.data, rendered.add_special_tokens, scope, memo)

    def tokenize(self, split: Split, memo: Memo) -> Prompt:
        try:
            return self.segmenter.tokenize(split, memo)
        except Exception as error:  # Such as an unknown character and no token to stand for it.
            raise Unsupported("the tokenizer cannot encode the prompt") from error
