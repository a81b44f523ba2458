"""From a request to prompt text, under one model's templates and its workers' flags."""

from msgspec import Struct

from warmroute.api import Api, Body
from warmroute.prompt import chat, messages, responses
from warmroute.prompt.conversation import Conversation, Settings, refuse
from warmroute.prompt.errors import Unsupported
from warmroute.prompt.memo import Memo
from warmroute.prompt.template import ChatTemplate

DIALECTS = {
    Api.CHAT: chat.convert,
    Api.MESSAGES: messages.convert,
    Api.RESPONSES: responses.convert,
}
EFFORTS = ("low", "medium", "high", "xhigh", "max")
# Template arguments that steer vLLM or transformers instead of only reaching the template.
RESERVED = ("chat_template", "tools", "documents", "messages", "sanitize_control_tokens")


class Rendered(Struct, frozen=True, gc=False):
    data: bytes
    add_special_tokens: bool
    # The features that the request uses. Requests with the same ones take the same code paths.
    traits: frozenset[str] = frozenset()

    @property
    def text(self) -> str:
        return self.data.decode()


class Renderer:
    def __init__(self, templates: dict[str, str], special_tokens: Body, flags: Body) -> None:
        """`templates` are the model's own by name, and `flags` come from a render fingerprint."""
        if served := flags.get("chat_template") or flags.get("chat_template_fallback"):
            templates = {"default": templates.get(served) or served}
        content_format = flags.get("chat_template_content_format") or "auto"
        self.templates = {
            name: ChatTemplate(source, content_format)
            for name, source in templates.items()
            if name in ("default", "tool_use")
        }
        self._variables = special_tokens | (flags.get("default_chat_template_kwargs") or {})
        self._efforts: dict[str, str] = flags.get("reasoning_effort_map") or {}
        self._settings = Settings(
            hide_unusable_tools=bool(flags.get("exclude_tools_when_tool_choice_none")),
            merge_inline_system=not all(t.takes_inline_system() for t in self.templates.values()),
            disabled_thinking_effort=self._disabled_thinking_effort(
                flags.get("anthropic_disabled_thinking_effort")
            ),
        )

    def convert(self, api: Api, body: Body, memo: Memo | None = None) -> Conversation:
        refuse(body.get("kv_transfer_params") or {}, "prompt_token_ids")
        return DIALECTS[api](body, self._settings, memo or Memo())

    def render(
        self, conversation: Conversation, add_special_tokens: bool = False, memo: Memo | None = None
    ) -> Rendered:
        template = self.templates.get("default")
        if conversation.tools is not None:
            template = self.templates.get("tool_use", template)
        if template is None:
            raise Unsupported("the model has no chat template")
        features = {
            "tools": conversation.tools,
            "template arguments": conversation.kwargs,
            "effort": conversation.effort,
            "no generation prompt": not conversation.add_generation_prompt,
            "special tokens": add_special_tokens,
        }
        variables = self._variables_for(conversation)
        data, traits = template.render(conversation, variables, memo or Memo())
        return Rendered(data, add_special_tokens, traits.union(filter(features.get, features)))

    def _variables_for(self, conversation: Conversation) -> Body:
        given = dict(conversation.kwargs)
        refuse(given, *RESERVED)
        if conversation.effort is not None:
            effort = self._efforts.get(conversation.effort, conversation.effort)
            given["reasoning_effort"] = effort
            given.setdefault("enable_thinking", effort != "none")
        return self._variables | {k: v for k, v in given.items() if v not in (None, "auto")}

    def _disabled_thinking_effort(self, reported: str | None) -> str:
        """The effort that `thinking: disabled` means: "low" unless "none" has an effect.

        A fingerprint reports "none" also when the effort in use renders a greeting as "none" does.
        """
        if reported not in (None, "none"):
            return str(reported)
        without = self._greeting("none")
        if reported:
            return "low" if without == self._greeting("low") else "none"
        return "low" if without in (None, *map(self._greeting, EFFORTS)) else "none"

    def _greeting(self, effort: str) -> str | None:
        try:
            return self.render(
                Conversation([{"role": "user", "content": "Hi"}], effort=effort)
            ).text
        except Unsupported:
            return None
