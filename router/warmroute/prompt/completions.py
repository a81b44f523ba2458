"""/v1/completions, whose prompt is text or token ids and meets no template."""

from warmroute.api import Body
from warmroute.prompt.conversation import refuse
from warmroute.prompt.errors import Unsupported
from warmroute.prompt.keys import pack_tokens
from warmroute.prompt.prompt import WholePrompt


def is_batch(body: Body) -> bool:
    prompt = body.get("prompt")
    return isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)


def convert(body: Body) -> str | WholePrompt:
    """The prompt's text, or the prompt itself if it came as token ids."""
    refuse(body, "suffix", "prompt_embeds", "truncate_prompt_tokens")
    if is_batch(body):
        raise Unsupported("the request has several prompts")
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        prompt = prompt[0]
    if isinstance(prompt, str):
        return prompt
    if not isinstance(prompt, list):
        raise Unsupported("the prompt is neither text nor token ids")
    try:
        return WholePrompt(pack_tokens(prompt))
    except (TypeError, OverflowError) as error:
        raise Unsupported("the prompt holds something that is not a token id") from error
