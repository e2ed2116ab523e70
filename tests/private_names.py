"""Finds where a module uses a name that may be private to another library.

Source code does not say whose an object is. So a name with a leading underscore is allowed only where the object is
certainly ours: on `self`, `cls`, `super()` or a class of the same file. Our own marks on a library's objects start with
`_dist_pref_`.
"""

import ast
import inspect
import re
from contextlib import suppress

MARK = "_dist_pref_"
# These are public in Python, despite their underscore.
PUBLIC = {"_replace", "_asdict", "_fields", "_make", "_exit"}
# These are keys and parts of names in stored files, so they are allowed except as the name of an attribute.
STORED = {"_name_or_path", "_commit_hash", "_from_model_config", "_scale_inv"}
STRING_METHODS = {"startswith", "endswith", "removeprefix", "removesuffix", "replace", "split", "partition", "join"}
LOOKUPS = {"getattr", "setattr", "hasattr", "delattr"}


def is_private(name):
    return bool(re.match("_[a-zA-Z]", name)) and name not in PUBLIC and not name.startswith(MARK)


def private_uses(tree, namespace):
    """Returns the line and name of each use. `namespace` has the module's globals, in which base classes are found."""
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}

    def around(node):
        while node := parents.get(node):
            yield node

    found = []
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            names = list(filter(is_private, ".".join(paths).split(".")))
        elif isinstance(node, ast.keyword) and is_private(node.arg or ""):
            names = [node.arg]
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = _class_of(node.value, tree, around(node))
            names = [] if owner and _is_own(node.attr, owner, tree, namespace) else [node.attr]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and _names_private(node, [*around(node)]):
            names = [node.value]
        found += [(node.lineno, name) for name in names]
    return found


def _class_of(receiver, tree, enclosing):
    """Returns the class of this file that `receiver` is, or is an instance of, or None if that is not certain."""
    name = ast.unparse(receiver)
    is_own_instance = name in ("self", "cls", "super()")
    classes = (node for node in (enclosing if is_own_instance else tree.body) if isinstance(node, ast.ClassDef))
    return next((node for node in classes if is_own_instance or node.name == name), None)


def _is_own(name, owner, tree, namespace):
    """A class that extends a library's also has that library's private names, so the name must be one that we made."""
    ancestors = [each for base in owner.bases for each in getattr(eval(ast.unparse(base), namespace), "__mro__", ())]
    foreign = [each for each in ancestors if each.__module__.partition(".")[0] not in ("dist_pref", "builtins", "abc")]
    for each in foreign:
        with suppress(OSError, TypeError):  # a class that is written in C has no source
            if re.search(rf"\b{name}\b", inspect.getsource(each)):
                return False
    stores = (node for node in ast.walk(tree) if isinstance(getattr(node, "ctx", None), ast.Store))
    defined = {getattr(node, "attr", None) or getattr(node, "id", None) for node in stores}
    defined |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    return not foreign or name in defined or any(hasattr(each, name) for each in ancestors)


def _names_private(string, enclosing):
    """Whether a string is, or starts, a private name or a dotted path through one."""
    text, parent = string.value, enclosing[0]
    is_piece = isinstance(parent, ast.JoinedStr)
    if is_piece and parent.values[0] is not string:
        return False
    if any(_is_looked_up(inner, outer) for inner, outer in zip([string, *enclosing], enclosing, strict=False)):
        return text == "_" or is_private(text)
    is_edited = isinstance(parent, ast.Call) and getattr(parent.func, "attr", None) in STRING_METHODS
    is_path = re.fullmatch(r"[\w.:]+", text) and any(map(is_private, re.split("[.:]", text)))
    is_our_class = any(isinstance(node, ast.ClassDef) and node.name == text for node in enclosing[-1].body)
    return bool(is_path) and not (is_piece or is_edited or is_our_class or text in STORED)


def _is_looked_up(inner, outer):
    """Whether `outer` takes `inner` for the name of an attribute."""
    if isinstance(outer, ast.Call) and ast.unparse(outer.func) in LOOKUPS:
        return inner in outer.args[1:2]
    if isinstance(outer, ast.Call) and isinstance(outer.func, ast.Attribute):
        return _is_attributes(outer.func.value) and inner in outer.args[:1]
    if isinstance(outer, ast.Subscript):
        return _is_attributes(outer.value) and inner is outer.slice
    return isinstance(outer, ast.Compare) and _is_attributes(outer.comparators[0]) and inner is outer.left


def _is_attributes(node):
    return bool(re.fullmatch(r"vars\(.*\)|.*\.__dict__", ast.unparse(node)))
