"""One chat template: from a conversation to the text that the model reads."""

from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from warmroute.api import Body
from warmroute.prompt import resume
from warmroute.prompt.content_format import takes_parts
from warmroute.prompt.conversation import Conversation
from warmroute.prompt.errors import Unsupported
from warmroute.prompt.loops import make_resumable
from warmroute.prompt.memo import Memo
from warmroute.prompt.normalize import normalize
from warmroute.prompt.sandbox import Sandbox

# How transformers marks the end of an unfinished message. Its space is lost if the template trims.
END_MARK = "CONTINUE_FINAL_MESSAGE_TAG "


class ChatTemplate:
    def __init__(self, source: str, content_format: str = "auto") -> None:
        sandbox = Sandbox()
        sandbox.filters |= resume.FILTERS
        tree = sandbox.parse(source)
        self.source = source
        self._developer = '"developer"' in source or "'developer'" in source
        self._parts = content_format == "openai" or (content_format == "auto" and takes_parts(tree))
        self._plans = make_resumable(tree)
        self._template = sandbox.from_string(tree)
        # Jinja copies its globals for every rendering, which is slow for the ChainMap it makes.
        self._template.globals = dict(self._template.globals)

    def render(
        self, conversation: Conversation, variables: Body, memo: Memo
    ) -> tuple[bytes, frozenset[str]]:
        """The text in UTF-8, and the features that the messages use."""
        messages, traits = normalize(
            conversation, memo, parts=self._parts, developer=self._developer
        )
        if conversation.continue_final_message:
            if conversation.add_generation_prompt:
                raise Unsupported("the request both continues a message and starts a new one")
            messages = [*messages[:-1], _with_end_mark(messages[-1])]
        variables = variables | {
            "messages": messages,
            "tools": conversation.tools,
            "documents": None,
            "add_generation_prompt": conversation.add_generation_prompt,
        }
        try:
            rendering = resume.render(self._template, self._plans, variables, memo.notes.get(self))
        except UnicodeEncodeError as error:
            raise Unsupported("the prompt is not valid Unicode") from error
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Unsupported(f"the chat template failed: {error}") from error
        memo.notes[self] = rendering
        if not conversation.continue_final_message:
            return rendering.data, traits
        text, mark, after = rendering.data.decode().rpartition(END_MARK.strip())
        if not mark:
            raise Unsupported("the chat template drops the message to be continued")
        return (text if after.startswith(" ") else text.rstrip()).encode(), traits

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


def _with_end_mark(message: Body) -> Body:
    if isinstance(content := message["content"], str):
        return message | {"content": content + END_MARK}
    last = content[-1] | {"text": content[-1]["text"] + END_MARK}
    return message | {"content": [*content[:-1], last]}
