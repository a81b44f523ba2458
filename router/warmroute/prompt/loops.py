"""Rewrites a chat template so that its outer loops can resume where the last turn differs.

Jinja's scoping and the immutable sandbox leave a loop two effects: text, and attributes of
namespaces. So its first rounds need not run again if all that they read is as it was. This module
finds what they read, and `resume.py` compares it. There are three kinds of read:

    messages[i]                          an item of a list that may have grown
    i > ns.last_user, range(i, n)        a bound, which acts alike while i is below old and new
    anything else                        a value, which must be the same

The first two report each `i` as they run. A loop that fits no rule here is left as it is.
"""

from collections.abc import Iterable, Iterator

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from warmroute.prompt.resume import LOOP_FIELDS, RUN, Bound, Plan

_FOREIGN = (nodes.Extends, nodes.Block, nodes.Include, nodes.Import, nodes.FromImport)
_ORDERINGS = ("eq", "ne", "gt", "gteq", "lt", "lteq")


def make_resumable(template: nodes.Template) -> list[Plan]:
    """Changes the template in place. A loop's number is the place of its plan in the result."""
    statements = [(body, at) for body in _bodies(template) for at in range(len(body))]
    macros = [node for body, at in statements if isinstance(node := body[at], nodes.Macro)]
    # A macro is known by its name, and may see no variables but the template's own.
    if len({macro.name for macro in macros}) < len(list(template.find_all(nodes.Macro))):
        return []
    if template.find(_FOREIGN):  # type: ignore[arg-type]
        return []
    inner = _stored(template.find_all((nodes.For, nodes.Macro)))
    in_macros = _Reads(inner, written=None)
    for macro in macros:
        in_macros.visit(macro)

    plans: list[Plan] = []
    for body, at in statements:
        if isinstance(loop := body[at], nodes.For) and _can_resume(loop, macros):
            plan = _rewrite(loop, macros, inner, in_macros)
            variables = nodes.List([nodes.Name(name, "load") for name in plan.names])
            loop.iter = _call("resume", loop.iter, nodes.Const(len(plans)), variables)
            # In a scope of its own, reading a variable cannot change how Jinja resolves it.
            body[at] = nodes.Scope([loop])
            plans.append(plan)
    template.set_lineno(1)
    return plans


def _bodies(node: nodes.Template | nodes.If) -> Iterator[list[nodes.Node]]:
    """The lists of statements that run at most once and write straight to the output."""
    for body in (node.body, getattr(node, "elif_", []), getattr(node, "else_", [])):
        yield body
        for statement in body:
            if isinstance(statement, nodes.If):
                yield from _bodies(statement)


def _stored(scopes: Iterable[nodes.Node]) -> set[str]:
    return {n.name for scope in scopes for n in scope.find_all(nodes.Name) if n.ctx != "load"}


def _loop_uses(body: Iterable[nodes.Node]) -> Iterator[nodes.Node]:
    """Where a loop's body uses that loop's own `loop`: the attribute, or else the bare name."""
    for node in body:
        if _is_loop(node.node if isinstance(node, nodes.Getattr) else node):
            yield node
        else:
            nested = ("body",) if isinstance(node, nodes.For) else None
            yield from _loop_uses(node.iter_child_nodes(exclude=nested))


def _is_loop(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Name) and node.name == "loop"


def _can_resume(loop: nodes.For, macros: list[nodes.Macro]) -> bool:
    filters = {used.name for code in (loop, *macros) for used in code.find_all(nodes.Filter)}
    return (
        isinstance(loop.iter, nodes.Name)
        and not (loop.else_ or loop.test or loop.recursive or "random" in filters)
        and all(getattr(use, "attr", None) in LOOP_FIELDS for use in _loop_uses(loop.body))
    )


def _rewrite(
    loop: nodes.For, macros: list[nodes.Macro], inner: set[str], in_macros: "_Reads"
) -> Plan:
    written = {(to.name, to.attr) for code in (loop, *macros) for to in code.find_all(nodes.NSRef)}
    uses = list(_loop_uses(loop.body))
    reads = _Reads(inner, {attribute for _, attribute in written}, uses)
    loop.body = [reads.visit(statement) for statement in loop.body]
    fields = [nodes.Name(RUN + name, "store") for name in LOOP_FIELDS]
    loop.target = nodes.Tuple([loop.target, *fields], "store")

    values = sorted({*reads.values, *in_macros.values, *written})
    lists, bounds = sorted(reads.lists | in_macros.lists), sorted(reads.bounds)
    return Plan(
        names=sorted({*lists, *dict(values), *(bound.name for bound in bounds)}),
        values=values,
        lists=lists,
        bounds=bounds,
        written=sorted(written),
        looks_ahead=any(getattr(use, "attr", None) in ("last", "nextitem") for use in uses),
    )


def _call(name: str, value: nodes.Node, *others: nodes.Node) -> nodes.Filter:
    """A method of the run, as a filter, since the sandbox does not inspect those calls."""
    return nodes.Filter(nodes.Name(RUN, "load"), RUN + name, [value, *others], [], None, None)


class _Reads(NodeTransformer):
    """Collects what some code reads, and makes it report the positions that it asks about."""

    def __init__(
        self, inner: set[str], written: set[str] | None, loop_uses: Iterable[nodes.Node] = ()
    ) -> None:
        """Macros, which any loop may call, have no known `written` attributes, and so no bounds."""
        # A name, with an attribute or with "".
        self.values: set[tuple[str, str]] = set()
        self.lists: set[str] = set()
        self.bounds: set[Bound] = set()
        self._inner = inner | {"loop"}
        self._written = written
        self._loop_uses = set(map(id, loop_uses))

    def visit_Name(self, node: nodes.Name) -> nodes.Node:
        if node.ctx == "load" and node.name != "loop":
            self.values.add((node.name, ""))
        return node

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        if id(node) in self._loop_uses:
            return nodes.Name(RUN + node.attr, "load")
        if isinstance(node.node, nodes.Name) and node.node.name != "loop":
            self.values.add((node.node.name, node.attr))
            return node
        return self.generic_visit(node)

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        if not (name := self._outer(node.node)) or isinstance(node.arg, nodes.Slice):
            return self.generic_visit(node)
        self.lists.add(name)
        node.arg = _call("index", self.visit(node.arg), nodes.Name(name, "load"))
        return node

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        if len(node.ops) == 1 and (right := node.ops[0]).op in _ORDERINGS:
            for side, other in ((right, node), (node, right)):
                if bound := self._bound(side.expr):
                    self.bounds.add(bound)
                    other.expr = _call("compare", self.visit(other.expr), side.expr)
                    return node
        return self.generic_visit(node)

    def visit_For(self, node: nodes.For) -> nodes.Node:
        call = node.iter
        if not (
            isinstance(call, nodes.Call)
            and self._outer(call.node) == "range"
            and len(call.args) in (1, 2)
            and (bound := self._bound(call.args[-1]))
            and not (call.dyn_args or node.recursive or any(_loop_uses(node.body)))
        ):
            return self.generic_visit(node)
        self.bounds.add(bound)
        stop = call.args.pop()
        self.generic_visit(node)
        call.args.append(stop)
        node.iter = _call("count", call)
        return node

    def _outer(self, node: nodes.Node) -> str | None:
        """The name of a variable that no loop or macro sets."""
        return node.name if isinstance(node, nodes.Name) and node.name not in self._inner else None

    def _bound(self, node: nodes.Node) -> Bound | None:
        """What it is made of, if it is simple and has one value all through the loop."""
        if self._written is None:
            return None
        offset, attribute, is_length = 0, "", False
        match node:
            case nodes.Add(right=nodes.Const(value=int(number))):
                node, offset = node.left, number
            case nodes.Sub(right=nodes.Const(value=int(number))):
                node, offset = node.left, -number
        match node:
            case nodes.Getattr(node=owner, attr=str(attr)) if attr not in self._written:
                node, attribute = owner, attr
            case nodes.Filter(name="length" | "count", node=nodes.Name() as sized):
                node, is_length = sized, True
        return Bound(name, attribute, is_length, offset) if (name := self._outer(node)) else None
