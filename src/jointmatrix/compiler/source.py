"""Finds a function's syntax tree, and the outside names that it reads."""

from __future__ import annotations
import __future__

import ast
import dis
import linecache
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType

from jointmatrix.errors import CompileError, Location

Definition = ast.FunctionDef | ast.Lambda
Attributes = dict[str, "Attributes"]
_POSTPONED_ANNOTATIONS = __future__.annotations.compiler_flag


@lru_cache(maxsize=32)
def _parsed(text: str) -> tuple[ast.Module, list[Definition]]:
    tree = ast.parse(text)
    return tree, [node for node in ast.walk(tree) if isinstance(node, Definition)]


def _first_line(node: Definition) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


def _nested(code: CodeType) -> Iterator[CodeType]:
    for item in code.co_consts:
        if isinstance(item, CodeType):
            yield item
            yield from _nested(item)


@lru_cache(maxsize=32)
def _compiled(tree: ast.Module, flags: int, apart: bool) -> list[CodeType]:
    """A notebook compiles a cell's statements apart, which gives other bytecode than a file's."""
    units = [ast.Module([statement], []) for statement in tree.body] if apart else [tree]
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return [code for unit in units for code in _nested(compile(unit, "", "exec", flags, dont_inherit=True))]


def _meaning(code: CodeType) -> tuple[object, ...]:
    constants = [_meaning(item) if isinstance(item, CodeType) else repr(item) for item in code.co_consts]
    parameters = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, parameters, constants


def _find(code: CodeType, text: str) -> Definition | None:
    """The definition in `text` that compiles to this very code. The file may have been edited since."""
    (tree, nodes), start = _parsed(text), (code.co_name, code.co_firstlineno)
    named = [node for node in nodes if (getattr(node, "name", "<lambda>"), _first_line(node)) == start]
    for apart in False, True:
        for twin in _compiled(tree, code.co_flags & _POSTPONED_ANNOTATIONS, apart):
            if (twin.co_name, twin.co_firstlineno) == start and _meaning(twin) == _meaning(code):
                return next((node for node in reversed(named) if _holds(node, twin)), None)  # the innermost
    return None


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
        with suppress(SyntaxError):
            if node := _find(code, "".join(linecache.getlines(file))):
                return node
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
