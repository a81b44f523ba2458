"""A model's tokenizer, chat templates and special tokens, from a folder or the Hugging Face Hub."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
from tokenizers import CompiledTokenizer, Tokenizer

from warmroute.api import Body

NEEDED = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
GPT2_SPLITTING = {"type": "ByteLevel", "trim_offsets": True, "use_regex": True}


@dataclass(frozen=True, slots=True)
class ModelFiles:
    tokenizer: CompiledTokenizer
    templates: dict[str, str]
    special_tokens: dict[str, str]


def read_model_files(source: str) -> ModelFiles:
    folder = _folder(source)
    config = _optional_json(folder / "special_tokens_map.json")
    config |= _optional_json(folder / "tokenizer_config.json")
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    return ModelFiles(_tokenizer(folder, config), _templates(folder, config), special_tokens)


def _folder(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists() or source.startswith(("/", ".", "~")):
        raise FileNotFoundError("it is not a folder on this machine")
    # Imported here because it is slow to import, and a folder does not need it.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    return Path(snapshot_download(source, allow_patterns=NEEDED))


def _tokenizer(folder: Path, config: Body) -> CompiledTokenizer:
    """tokenizer.json, with the changes that transformers makes when vLLM loads it."""
    fields = msgspec.json.decode(_text(folder / "tokenizer.json"), type=dict[str, msgspec.Raw])
    added = {token["id"]: token for token in msgspec.json.decode(fields.get("added_tokens", "[]"))}
    for token_id, token in (config.get("added_tokens_decoder") or {}).items():
        added[int(token_id)] = added.get(int(token_id), {"id": int(token_id)}) | token
    changes: Body = {"added_tokens": list(added.values())}

    # For these model types it obeys the class name, and that class ignores the file's splitting.
    named_gpt2 = config.get("tokenizer_class") in ("GPT2Tokenizer", "GPT2TokenizerFast")
    model_type = _optional_json(folder / "config.json").get("model_type")
    if named_gpt2 and model_type in (None, "gpt2", "llama"):
        prefix = {"add_prefix_space": bool(config.get("add_prefix_space"))}
        changes |= {"normalizer": None, "pre_tokenizer": GPT2_SPLITTING | prefix}
    return Tokenizer.from_str(msgspec.json.encode(fields | changes).decode()).compile()


def _templates(folder: Path, config: Body) -> dict[str, str]:
    """Template files win over the templates in the configuration."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        paths["default"] = default
    if paths:
        return {name: _text(path) for name, path in paths.items()}
    configured = config.get("chat_template") or []
    if isinstance(configured, str):
        return {"default": configured}
    return {entry["name"]: entry["template"] for entry in configured}


def _optional_json(path: Path) -> Body:
    return msgspec.json.decode(_text(path), type=Body) if path.exists() else {}


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")
