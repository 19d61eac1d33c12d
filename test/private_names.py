"""Reading from source code which of PyTorch's private names it uses."""

import ast
import re


NOT_PYTORCHS = {
    *("_asdict", "_fields", "_make", "_replace", "_run_module_as_main"),  # Python's
    *("_from_config", "_model_mapping", "_TORCH_OVERLAY_STRICT"),
    *("_backward", "_is_", "_is_mkldnn_", "_state", "_supported"),  # parts of names
    *("_c10d_functional", "_dtensor"),  # ops' namespaces
}


def is_private(name):
    return bool(re.fullmatch(r"_[a-zA-Z]\w*", name))


def used_in(paths):
    """Return those reached from an import, and the attributes of other objects."""
    dotted, attributes, own = set(), set(), set(NOT_PYTORCHS)
    for path in paths:
        tree = ast.parse(path.read_text("utf-8"))
        imported = dict(_imports(tree))
        dotted.update(imported.values())
        for node in ast.walk(tree):
            own.update(_defined_by(node))
            root, *names = _chain(node)
            if names and root in imported:
                # What follows a dunder or a counter is Python's.
                name = ".".join([imported[root], *names])
                dotted.add(re.sub(r"\.__\w+__.*|(?<=counters)\..*", "", name))
            elif names and root not in ("self", "aten", "_ATEN"):
                attributes.add(names[-1])
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                attributes.add(node.value)  # as for getattr() or vars()
    # An op is named by its schema, which PyTorch keeps compatible.
    dotted = {name for name in dotted if not name.startswith("torch.ops.")}
    dotted = {name for name in dotted if any(map(is_private, name.split(".")))}
    longest = {n for n in dotted if not any(m.startswith(f"{n}.") for m in dotted)}
    return longest, set(filter(is_private, attributes)) - own


def _imports(tree):
    for node in ast.walk(tree):
        is_import = isinstance(node, (ast.Import, ast.ImportFrom))
        for alias in node.names if is_import else ():
            name = ".".join(filter(None, [getattr(node, "module", ""), alias.name]))
            if name.split(".")[0] == "torch" and not getattr(node, "level", 0):
                yield alias.asname or alias.name, name


def _chain(node):
    if isinstance(node, ast.Attribute):
        return [*_chain(node.value), node.attr]
    return [getattr(node, "id", "")]


def _defined_by(node):
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        yield node.name
    elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
        yield node.target.id
    elif _chain(node)[0] == "self" and isinstance(node.ctx, ast.Store):
        yield _chain(node)[-1]
