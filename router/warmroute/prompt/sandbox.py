"""The Jinja environment that chat templates expect, with short cuts for what they do most."""

import json
from datetime import datetime
from functools import lru_cache
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import TemplateError, Undefined, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range
from jinja2.utils import Namespace

DICT_ATTRIBUTES = frozenset(dir(dict))
# Attributes that the sandbox allows on every value of exactly these types.
HARMLESS: dict[type, frozenset[str]] = {
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset({"startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace"}),
    LoopContext: frozenset({"first", "last", "index", "index0", "previtem", "nextitem"}),
}

_plain_json = json.JSONEncoder(ensure_ascii=False).encode


class _Inlining(CodeGenerator):
    """Compiles `message.role` and `message["role"]` to a plain lookup, for a dict that has it."""

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if node.attr in DICT_ATTRIBUTES:
            super().visit_Getattr(node, frame)
        else:
            self._look_up(node.node, node.attr, "getattr", frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and type(node.arg.value) is str:
            self._look_up(node.node, node.arg.value, "getitem", frame)
        else:
            super().visit_Getitem(node, frame)

    def _look_up(self, owner: nodes.Node, key: str, otherwise: str, frame: Frame) -> None:
        held = self.temporary_identifier()
        self.write(f"({held}[{key!r}] if type({held} := ")
        self.visit(owner, frame)
        self.write(
            f") is dict and {key!r} in {held} else environment.{otherwise}({held}, {key!r}))"
        )


@lru_cache(1024)
def _absent(name: str) -> Undefined:
    return Undefined(name=name)


class Sandbox(ImmutableSandboxedEnvironment):
    """Gives the answers of Jinja's sandbox, but skips its checks where the type settles them."""

    code_generator_class = _Inlining

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols]
        )
        self.filters["tojson"] = _tojson
        self.globals["raise_exception"] = raise_exception
        self.globals["strftime_now"] = lambda form: datetime.now().strftime(form)

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else _absent(attribute)
        if attribute in HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and not attribute.startswith("_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                return _absent(attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        # Templates that expect content parts go through a string's characters, and ask each.
        if type(obj) is str and type(argument) is str and not hasattr(obj, argument):
            return _absent(argument)
        return super().getitem(obj, argument)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(obj)
        if not (
            kind is BuiltinMethodType or kind is Macro or obj is Namespace or obj is safe_range
        ):
            return super().call(context, obj, *args, **kwargs)
        # Jinja adds these two for functions that ask for the context.
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return obj(*args, **kwargs)


class Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Python's own JSON, spacing and all, in place of Jinja's HTML-safe filter."""
    if not ensure_ascii and indent is None and separators is None and not sort_keys:
        return _plain_json(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
