"""Finds a function's syntax tree, and the outside names that it reads."""

from __future__ import annotations
import __future__

import ast
import dis
import gc
import inspect
import linecache
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CellType, CodeType, FunctionType

from jointmatrix.errors import CompileError, Location

Definition = ast.FunctionDef | ast.Lambda
Attributes = dict[str, "Attributes"]
_POSTPONED_ANNOTATIONS = __future__.annotations.compiler_flag
_PARSER = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_PARSER.acquire, after_in_parent=_PARSER.release, after_in_child=_PARSER.release
    )


def _parse(text: str) -> tuple[ast.Module, list[Definition]]:
    """Python 3.11 raises SystemError if two threads build trees at once, as a finaliser lets them."""
    with _PARSER:
        collects = gc.isenabled()
        try:
            gc.disable()
            tree = ast.parse(text)
        finally:
            if collects:
                gc.enable()
    return tree, [node for node in ast.walk(tree) if isinstance(node, Definition)]


_parsed = lru_cache(maxsize=32)(_parse)


def _first_line(node: Definition) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


def _nested(code: CodeType) -> Iterator[CodeType]:
    for item in code.co_consts:
        if isinstance(item, CodeType):
            yield item
            yield from _nested(item)


def _compile(tree: ast.Module, flags: int, apart: bool) -> list[CodeType]:
    """A notebook compiles a cell's statements apart, which gives other bytecode than a file's."""
    units = [ast.Module([statement], []) for statement in tree.body] if apart else [tree]
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return [code for unit in units for code in _nested(compile(unit, "", "exec", flags, dont_inherit=True))]


_compiled = lru_cache(maxsize=32)(_compile)


def _meaning(code: CodeType) -> tuple[object, ...]:
    constants = [_meaning(item) if isinstance(item, CodeType) else repr(item) for item in code.co_consts]
    parameters = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, parameters, constants


def _find(code: CodeType, text: str) -> Definition | None:
    """The definition in `text` that compiles to this very code. The file may have been edited since."""
    (tree, nodes), start = _parsed(text), (code.co_name, code.co_firstlineno)
    named = [node for node in nodes if (getattr(node, "name", "<lambda>"), _first_line(node)) == start]
    if len(named) == 1 and any("@pytest_ar" in inner.co_names for inner in (code, *_nested(code))):
        return named[0]  # pytest has rewritten its assertions, so no text compiles to it
    flags = code.co_flags & _POSTPONED_ANNOTATIONS
    for apart in False, True:
        for twin in _compiled(tree, flags, apart):
            if (twin.co_name, twin.co_firstlineno) != start or _meaning(twin) != _meaning(code):
                continue
            if len(named) == 1 or any(column is not None for _, _, column, _ in twin.co_positions()):
                return next((node for node in reversed(named) if _holds(node, twin)), None)  # the innermost
            return next(
                (x for x in named if _meaning(code) in _meanings(text, nodes.index(x), flags, apart)), None
            )
    return None


def _meanings(text: str, index: int, flags: int, apart: bool) -> list[tuple[object, ...]]:
    """What one definition compiles to. Where code has no columns, a line of its own tells it from others."""
    tree, nodes = _parse(text)
    nodes[index].lineno = nodes[index].end_lineno = line = len(text) + 1
    return [_meaning(twin) for twin in _compile(tree, flags, apart) if twin.co_firstlineno == line]


def _holds(node: Definition, code: CodeType) -> bool:
    """Tells apart lambdas that start on one line."""
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    inner = (node.body.lineno, node.body.col_offset) if isinstance(node, ast.Lambda) else start
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if a and b and c is not None and d]
    return isinstance(node, ast.FunctionDef) or all(inner <= first and last <= end for first, last in spans)


def _texts(code: CodeType, file: str) -> Iterator[str]:
    yield "".join(linecache.getlines(file))
    linecache.checkcache(file)
    yield "".join(linecache.getlines(file))
    # `inspect` also asks a module's loader, and for a function of `__main__` the interactive prompt.
    cells = tuple(CellType() for _ in code.co_freevars)
    subject = FunctionType(code, {"__name__": "__main__"}, closure=cells) if file.startswith("<") else code
    with suppress(OSError):
        yield "".join(inspect.findsource(subject)[0])


@lru_cache(maxsize=1024)
def definition(code: CodeType, file: str) -> Definition:
    """`file` is part of the key because equal code objects may come from different files."""
    for text in _texts(code, file):
        with suppress(SyntaxError):
            if node := _find(code, text):
                return node
    if file.startswith(os.path.dirname(os.path.dirname(_find.__code__.co_filename)) + os.sep):
        raise CompileError(
            "jointmatrix compiles its kernels from its own .py files, which are missing or have changed "
            "since it was imported; install it with its sources, and restart Python",
            Location(file, code.co_firstlineno),
        )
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
    return {name: attributes for name, attributes in names.items() if not name.startswith("@")}  # pytest's
