"""`break` and `continue`. The IR has neither, so a loop's body is rewritten with flags and branches."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any


def _jumps(statements: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Those of this loop, and not of a loop inside it."""
    for statement in statements:
        if isinstance(statement, ast.Break | ast.Continue):
            yield statement
        elif isinstance(statement, ast.If):
            yield from _jumps(statement.body + statement.orelse)


def _always_jump(statements: Sequence[ast.stmt]) -> bool:
    return any(
        isinstance(x, ast.Break | ast.Continue)
        or (isinstance(x, ast.If) and _always_jump(x.body) and _always_jump(x.orelse))
        for x in statements
    )


def _if(test: ast.expr, body: list[Any], orelse: list[Any]) -> ast.If:
    return ast.If(test, body, orelse, lineno=test.lineno)


class Body:
    """`statements` is one turn of a loop. If it `breaks`, the variable `goes_on` is false after a break.

    The flags' names are no identifiers, so no kernel can use them.
    """

    def __init__(self, loop: ast.For | ast.While) -> None:
        self.line, self.statements = loop.lineno, loop.body
        self.goes_on, self._in_turn = (f"{name} {loop.lineno}" for name in ("loop", "turn"))
        jumps = [*_jumps(loop.body)]
        self.breaks = any(isinstance(x, ast.Break) for x in jumps)
        if jumps:
            start = [self._set(flag, True) for flag in (self.goes_on, self._in_turn)]
            self.statements = start + self._without_jumps(loop.body)

    def unrolled(self, starts: Sequence[Any]) -> list[Any]:
        """One turn after each of `starts`."""
        turns = [[start, *self.statements] for start in starts]
        if self.breaks:
            # Setting the flag again makes it a constant, for a path that a `return` keeps apart.
            test, stop = self._get(self.goes_on), self._set(self.goes_on, False)
            turns[1:] = [[_if(test, turn, [stop])] for turn in turns[1:]]
        return [step for turn in turns for step in turn]

    def _get(self, flag: str) -> ast.expr:
        return ast.Name(flag, ast.Load(), lineno=self.line)

    def _set(self, flag: str, value: bool) -> ast.stmt:
        return ast.Assign([self._get(flag)], ast.Constant(value, lineno=self.line), lineno=self.line)

    def _without_jumps(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        at = next((i for i, x in enumerate(statements) if any(_jumps([x]))), None)
        if at is None:
            return statements
        before, jump, rest = statements[:at], statements[at], statements[at + 1 :]
        if not isinstance(jump, ast.If):
            flags = [self._in_turn] + [self.goes_on] * isinstance(jump, ast.Break)
            return before + [self._set(flag, False) for flag in flags]
        arms = [jump.body, jump.orelse]
        if any(ends := [*map(_always_jump, arms)]):  # only the other arm reaches the rest
            arms, rest = [arm if end else arm + rest for arm, end in zip(arms, ends)], []
        guarded = [_if(self._get(self._in_turn), self._without_jumps(rest), [])] if rest else []
        return [*before, _if(jump.test, *map(self._without_jumps, arms)), *guarded]
