"""One chat template: from a conversation to the text that the model reads."""

from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from warmroute.api import Body
from warmroute.prompt.content_format import takes_parts
from warmroute.prompt.conversation import Conversation
from warmroute.prompt.errors import Unsupported
from warmroute.prompt.normalize import normalize
from warmroute.prompt.sandbox import Sandbox

# How transformers marks the end of an unfinished message. Its space is lost if the template trims.
END_MARK = "CONTINUE_FINAL_MESSAGE_TAG "


class ChatTemplate:
    def __init__(self, source: str, content_format: str = "auto") -> None:
        sandbox = Sandbox()
        self.source = source
        self._template = sandbox.from_string(source)
        self._developer = '"developer"' in source or "'developer'" in source
        self._parts = content_format == "openai" or (
            content_format == "auto" and takes_parts(sandbox.parse(source))
        )

    def render(self, conversation: Conversation, variables: Body, traits: set[str]) -> str:
        messages = normalize(
            conversation, parts=self._parts, developer=self._developer, traits=traits
        )
        if conversation.continue_final_message:
            if conversation.add_generation_prompt:
                raise Unsupported("the request both continues a message and starts a new one")
            _mark_end(messages[-1])
        try:
            text = self._template.render(
                variables,
                messages=messages,
                tools=conversation.tools,
                documents=None,
                add_generation_prompt=conversation.add_generation_prompt,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Unsupported(f"the chat template failed: {error}") from error
        if not conversation.continue_final_message:
            return text
        text, mark, after = text.rpartition(END_MARK.strip())
        if not mark:
            raise Unsupported("the chat template drops the message to be continued")
        return text if after.startswith(" ") else text.rstrip()

    def takes_inline_system(self) -> bool:
        """vLLM's own test, which runs without the helpers that templates are normally given."""
        bare = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols]
        )
        messages = [{"role": role, "content": "t"} for role in ("system", "user") * 2]
        try:
            bare.from_string(self.source).render(messages=messages, add_generation_prompt=False)
        except Exception:
            return False
        return True


def _mark_end(message: Body) -> None:
    if isinstance(message["content"], str):
        message["content"] += END_MARK
    else:
        message["content"][-1]["text"] += END_MARK
