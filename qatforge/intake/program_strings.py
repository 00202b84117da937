"""Checks for the strings of a program, which torch would evaluate, import or paste into code."""

import ast
import functools
import json
import keyword
import re
from typing import Any

from qatforge.intake.program_operators import OPERATORS

_FUNCTIONS = {
    *("Add", "Mul", "Min", "Max", "FloorDiv", "Mod", "PythonMod", "CleanDiv", "CeilDiv"),
    *("ToFloat", "TruncToInt", "FloorToInt", "CeilToInt", "IntTrueDiv", "FloatTrueDiv"),
    *("Equality", "Unequality", "LessThan", "GreaterThan", "StrictLessThan", "StrictGreaterThan"),
}
_ATOM = re.compile(
    r"Integer\(-?\d{1,19}\)|-?\d{1,19}|true|false"
    r"|Symbol\('s\d{1,6}'(, (positive|nonnegative|integer)=True)*\)"
    r"|Float\('-?\d{1,19}\.\d{1,20}', precision=53\)"
)
_SMALL_POWER = re.compile(r"Integer\([2-4]\)")
_MAX_NESTING = 32
_MAPPINGS = ("builtins.dict", "collections.OrderedDict", "transformers.")
_SEQUENCES = ("builtins.tuple", "builtins.list", "collections.namedtuple")


def identifier(text: str) -> str:
    plain = text.isascii() and text.isidentifier() and len(text) <= 512
    if not plain or keyword.iskeyword(text) or text.startswith("__"):
        raise ValueError(f"{text[:80]!r} is not a plain name. Use letters, digits and _.")
    return text


def dotted_path(text: str) -> str:
    parts = text.split(".")
    if len(parts) > _MAX_NESTING:
        raise ValueError(f"A name has over {_MAX_NESTING} parts.")
    for part in parts:
        if not re.fullmatch("[0-9]{1,9}", part):
            identifier(part)
    return text


def operator(target: str) -> str:
    if target.startswith("torch.ops.higher_order."):
        raise ValueError(
            f"It holds a nested graph ({target[:80]!r}). If that comes from no_grad or autocast "
            "in forward, save program.run_decompositions({}) instead."
        )
    if target not in OPERATORS:
        raise ValueError(
            f"It calls {target[:80]!r}, which is not among the operators that a stored program "
            "may call. Use qat.prepare in your own process for this model."
        )
    return target


@functools.lru_cache(maxsize=4096)
def size_expression(text: str) -> str:
    """The expression written afresh, if it is arithmetic on sizes. sympify runs it as Python."""
    try:
        tree = ast.parse(text, mode="eval").body
        if _is_arithmetic(tree, powers=True):
            return ast.unparse(tree)
    except (SyntaxError, RecursionError, MemoryError):
        pass
    raise ValueError(f"{text[:80]!r} is not arithmetic on the sizes of the inputs.")


def _is_arithmetic(node: ast.expr, *, powers: bool) -> bool:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not node.keywords:
        if node.func.id in _FUNCTIONS:
            return all(_is_arithmetic(argument, powers=powers) for argument in node.args)
        if node.func.id == "Pow" and powers and len(node.args) == 2:
            base, exponent = node.args
            small = _SMALL_POWER.fullmatch(ast.unparse(exponent))
            return bool(small) and _is_arithmetic(base, powers=False)
    return bool(_ATOM.fullmatch(ast.unparse(node)))


def plain_structure(text: str) -> str:
    """A pytree spec of tuples, lists and dicts alone. Other types would be imported."""
    try:
        _, tree = json.loads(text)
        return json.dumps([1, _plain_node(tree, 0)])
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("The structure of its inputs or outputs is damaged.") from error


def _plain_node(node: dict[str, Any], depth: int) -> dict[str, Any]:
    kind = node["type"]
    if kind is None:
        return {"type": None, "context": None, "children_spec": []}
    if depth > _MAX_NESTING or not kind.startswith(_MAPPINGS + _SEQUENCES):
        raise ValueError(
            f"It takes or returns a {kind[:80]!r}. Use tensors in tuples, lists and dicts."
        )
    children = [_plain_node(child, depth + 1) for child in node["children_spec"]]
    if kind.startswith(_SEQUENCES):
        kind = kind if kind == "builtins.list" else "builtins.tuple"
        return {"type": kind, "context": "null", "children_spec": children}
    keys = [identifier(key) for key in json.loads(node["context"])]
    return {"type": "builtins.dict", "context": json.dumps(keys), "children_spec": children}
