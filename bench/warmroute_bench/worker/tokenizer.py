"""A small tokenizer and chat template, so that simulated workers need no download."""

from pathlib import Path

import msgspec

from warmroute_bench.traffic.words import WORDS

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
TAGS = ("tools", "tool_call", "tool_result", "think")
MARKUP_WORDS = (
    *("system", "assistant", "function", "description", "parameters", "properties"),
    *("arguments", "required", "object", "string"),
)
PUNCTUATION = ('{"', '":', '",', '"}', '"}}', ' "', ' {"', "},", "}}")

# With `enable_thinking` off the head of the prompt changes, as it does under some real templates.
CHAT_TEMPLATE = r"""
{%- set thinking_off = enable_thinking is defined and not enable_thinking -%}
{%- if thinking_off -%}
  {{- '<|im_start|>system\nthink less<|im_end|>\n' -}}
{%- endif -%}
{%- if tools -%}
  {{- '<|im_start|>system\n<tools>\n' -}}
  {%- for tool in tools -%}
    {{- (tool | tojson) + '\n' -}}
  {%- endfor -%}
  {{- '</tools><|im_end|>\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {{- '<|im_start|>' + message.role + '\n' -}}
  {%- set reasoning = message.reasoning_content or message.reasoning -%}
  {%- if reasoning -%}
    {{- '<think>' + reasoning + '</think>' -}}
  {%- endif -%}
  {%- if message.role == 'tool' -%}
    {{- '<tool_result>' + (message.content or '') + '</tool_result>' -}}
  {%- else -%}
    {{- message.content or '' -}}
  {%- endif -%}
  {%- for call in message.tool_calls or [] -%}
    {%- set function = {'name': call.function.name, 'arguments': call.function.arguments} -%}
    {{- '<tool_call>' + (function | tojson) + '</tool_call>' -}}
  {%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|im_start|>assistant\n' -}}
{%- endif -%}
""".strip()


def write_tokenizer(folder: Path) -> Path:
    """Write tokenizer.json and tokenizer_config.json into `folder`, and return it."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer.json").write_bytes(msgspec.json.encode(_tokenizer()))
    (folder / "tokenizer_config.json").write_bytes(msgspec.json.encode(config))
    return folder


def _tokenizer() -> dict[str, object]:
    alphabet = _byte_alphabet()
    vocab = {symbol: byte for byte, symbol in enumerate(alphabet)}
    merges = []
    words = (*WORDS, *MARKUP_WORDS)
    for text in (*(f" {word}" for word in words), *words, *PUNCTUATION):
        token = "".join(alphabet[byte] for byte in text.encode())
        for length in range(2, len(token) + 1):
            if token[:length] not in vocab:
                vocab[token[:length]] = len(vocab)
                merges.append((token[: length - 1], token[length - 1]))
    added = (*SPECIAL_TOKENS, *(f"<{slash}{tag}>" for tag in TAGS for slash in ("", "/")))
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": True,
    }
    return {
        "version": "1.0",
        "added_tokens": [
            {
                "id": token_id,
                "content": content,
                "special": content in SPECIAL_TOKENS,
                **dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False),
            }
            for token_id, content in enumerate(added, len(vocab))
        ],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        # `ignore_merges` makes a known word one token whatever order its letters would merge in.
        "model": {"type": "BPE", "ignore_merges": True, "vocab": vocab, "merges": merges},
    }


def _byte_alphabet() -> list[str]:
    """Byte-level BPE writes a visible byte as itself and numbers the others from U+0100."""
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    return [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
