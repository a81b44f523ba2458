"""vLLM's guess at whether a template wants a message's content as a list of parts.

It does if it loops over the content: directly, in a macro, or in a variable named `content`.
"""

from jinja2 import nodes


def takes_parts(tree: nodes.Template) -> bool:
    lists = _names_for_messages(tree)
    loops = list(tree.find_all(nodes.For))
    contents = {f"{_path(loop.target)}.content" for loop in loops if _origin(loop.iter) in lists}
    if any(_origin(loop.iter) in contents for loop in loops):
        return True

    in_macros = set()
    for macro in tree.find_all(nodes.Macro):
        given = _parameters_given(macro, contents, tree)
        for loop in macro.find_all(nodes.For):
            in_macros.add(id(loop))
            if _path(loop.iter) in given:
                return True
    return any(_path(loop.iter) == "content" and id(loop) not in in_macros for loop in loops)


def _names_for_messages(tree: nodes.Template) -> set[str]:
    """`messages`, and every variable or namespace field that is set from it."""
    assignments = []
    for assign in tree.find_all(nodes.Assign):
        target, value = _path(assign.target), assign.node
        if isinstance(value, nodes.Call) and _path(value.node) == "namespace":
            assignments += [(f"{target}.{kw.key}", _origin(kw.value)) for kw in value.kwargs]
        elif target:
            assignments.append((target, _origin(value)))
    names = {"messages"}
    while found := {target for target, origin in assignments if origin in names} - names:
        names |= found
    return names


def _parameters_given(macro: nodes.Macro, values: set[str], tree: nodes.Template) -> set[str]:
    """The macro's parameters for which some call passes one of these values."""
    names = [parameter.name for parameter in macro.args]
    given = set()
    for call in tree.find_all(nodes.Call):
        if _path(call.node) == macro.name:
            passed = [
                *zip(names, call.args, strict=False),
                *((k.key, k.value) for k in call.kwargs),
            ]
            given |= {name for name, value in passed if _origin(value) in values}
    return given


def _origin(node: nodes.Node | None) -> str:
    """The path of the value under any filters, tests and slices."""
    while isinstance(node, nodes.Filter | nodes.Test) or (
        isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
    ):
        node = node.node
    return _path(node)


def _path(node: nodes.Node | None) -> str:
    """`a.b` for both `a.b` and `a["b"]`."""
    match node:
        case nodes.Name():
            return node.name
        case nodes.NSRef():
            return f"{node.name}.{node.attr}"
        case nodes.Getattr():
            return f"{_path(node.node)}.{node.attr}"
        case nodes.Getitem(arg=nodes.Const(value=key)):
            return f"{_path(node.node)}.{key}"
    return ""
