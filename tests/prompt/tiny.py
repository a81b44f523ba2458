"""Tiny SentencePiece-style tokenizers, so that these tests download nothing."""

import json

CHATML = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
MERGES = [("▁", "a"), ("a", "b"), ("▁", "▁"), ("▁a", "b"), ("b", "▁")]


def metaspace(scheme):
    splitter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return {"pre_tokenizer": splitter}


def prepend():
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    steps = [{"type": "Prepend", "prepend": "▁"}, replace]
    return {"normalizer": {"type": "Sequence", "normalizers": steps}}


def added(content, **flags):
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"content": content, "special": True, **plain, **flags}


def tokenizer_json(tokens=None, pipeline=None):
    tokens = [added("<s>"), *(tokens or [added("<|start|>"), added("<|end|>")])]
    pieces = [token["content"] for token in tokens] + ["▁", "a", "b"]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)] + ["".join(pair) for pair in MERGES]
    text = [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"]
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [{"id": n, **token} for n, token in enumerate(tokens)],
            "model": {
                "type": "BPE",
                "byte_fallback": True,
                "vocab": {piece: n for n, piece in enumerate(pieces)},
                "merges": MERGES,
            },
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text[0]],
                "pair": text,
                "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
            },
            **(pipeline or metaspace("first")),
        }
    )


def write_model(folder, **config):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(tokenizer_json())
    config = {"chat_template": CHATML, "bos_token": {"content": "<s>"}, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)
