"""Finds a function's syntax tree, and the outside names that it reads."""

from __future__ import annotations

import ast
import dis
import linecache
from functools import lru_cache
from types import CodeType

from jointmatrix.errors import CompileError, Location

Definition = ast.FunctionDef | ast.Lambda
Attributes = dict[str, "Attributes"]


@lru_cache(maxsize=32)
def _definitions(text: str) -> list[Definition]:
    return [node for node in ast.walk(ast.parse(text)) if isinstance(node, Definition)]


def _first_line(node: Definition) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


def _is_source_of(node: Definition, code: CodeType) -> bool:
    """Whether each name and operator of the code stands in the tree, just where the code says."""
    if (getattr(node, "name", "<lambda>"), _first_line(node)) != (code.co_name, code.co_firstlineno):
        return False
    places: dict[tuple[int | None, ...], list[ast.AST]] = {}
    for statement in node.body if isinstance(node, ast.FunctionDef) else [node.body]:
        for part in ast.walk(statement):
            if isinstance(part, ast.expr | ast.stmt):
                span = part.lineno, part.end_lineno, part.col_offset, part.end_col_offset
                places.setdefault(span, []).append(part)
    return all(_agrees(step, places) for step in dis.get_instructions(code))


_SYMBOLS = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Mod: "%", ast.BitAnd: "&", ast.BitOr: "|",
    ast.BitXor: "^", ast.FloorDiv: "//", ast.Pow: "**", ast.LShift: "<<", ast.RShift: ">>", ast.MatMult: "@",
}  # fmt: skip


def _agrees(step: dis.Instruction, places: dict[tuple[int | None, ...], list[ast.AST]]) -> bool:
    span = tuple(step.positions or ())
    there = places.get(span, [])
    if None in span or (span[0] == span[1] and span[2] == span[3]):
        return True
    if step.opname in ("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF"):
        return all(part.id == step.argval for part in there if isinstance(part, ast.Name)) and (
            bool(there) or step.opname != "LOAD_GLOBAL"
        )
    if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST") and type(step.argval) in (int, float):
        return bool(there) and all(x.value == step.argval for x in there if isinstance(x, ast.Constant))
    if step.opname == "BINARY_OP":
        symbols = [_SYMBOLS[type(part.op)] for part in there if isinstance(part, ast.BinOp | ast.AugAssign)]
        return bool(there) and all(symbol == step.argrepr.rstrip("=") for symbol in symbols)
    return True


def _holds(node: Definition, code: CodeType) -> bool:
    """Tells apart lambdas that start on one line."""
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    inner = (node.body.lineno, node.body.col_offset) if isinstance(node, ast.Lambda) else start
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if a and b and c is not None and d]
    return isinstance(node, ast.FunctionDef) or all(inner <= first and last <= end for first, last in spans)


@lru_cache(maxsize=1024)
def definition(code: CodeType, file: str) -> Definition:
    """`file` is part of the key because equal code objects may come from different files."""
    for _ in range(2):
        try:
            nodes = _definitions("".join(linecache.getlines(file)))
        except SyntaxError:
            nodes = []
        found = [node for node in nodes if _is_source_of(node, code) and _holds(node, code)]
        if found:
            return found[-1]  # the innermost
        linecache.checkcache(file)
    raise CompileError(
        f"the source of {code.co_name} cannot be read, or has changed since it was run; "
        "define it in a file or a notebook cell, and run that again",
        Location(file, code.co_firstlineno),
    )


@lru_cache(maxsize=4096)
def outside_names(code: CodeType) -> Attributes:
    """The globals and free variables that the code reads, each with the attributes that follow it."""
    names: Attributes = {}

    def scan(inner: CodeType, free: set[str]) -> None:
        chain: Attributes | None = None
        for step in dis.get_instructions(inner):
            if step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_DEREF" and step.argval in free):
                chain = names.setdefault(step.argval, {})
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and chain is not None:
                chain = chain.setdefault(step.argval, {})
            elif step.opname != "EXTENDED_ARG":
                chain = None
        for item in inner.co_consts:
            if isinstance(item, CodeType):
                scan(item, free & set(item.co_freevars))

    scan(code, set(code.co_freevars))
    return names
