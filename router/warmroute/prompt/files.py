"""A model's tokenizer, chat templates and special tokens, from a folder or the Hugging Face Hub."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
from tokenizers import CompiledTokenizer, Tokenizer

from warmroute.api import Body

NEEDED = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]


@dataclass(frozen=True, slots=True)
class ModelFiles:
    tokenizer: CompiledTokenizer
    templates: dict[str, str]
    special_tokens: dict[str, str]


def read_model_files(source: str) -> ModelFiles:
    folder = _folder(source)
    tokenizer = Tokenizer.from_str(_text(folder / "tokenizer.json"))
    config = _optional_json(folder / "special_tokens_map.json")
    config |= _optional_json(folder / "tokenizer_config.json")
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    return ModelFiles(tokenizer.compile(), _templates(folder, config), special_tokens)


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


def _templates(folder: Path, config: Body) -> dict[str, str]:
    """Template files win over the templates in the configuration."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    paths |= {"default": path for path in folder.glob("chat_template.jinja")}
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
