"""Reads a function's syntax tree: computes what is known now, and emits IR for the rest."""

from __future__ import annotations

import ast
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import Parameter, Signature
from typing import Any

from jointmatrix.dtypes import DType
from jointmatrix.errors import CompileError, Location
from jointmatrix.frontend import arrays, flow, jumps, log, matrices, operators, scalars
from jointmatrix.frontend.flow import Frame, List
from jointmatrix.frontend.operators import MAX_UNROLLED, Parallel, Range, items
from jointmatrix.frontend.source import Definition
from jointmatrix.frontend.tiles import Tiles
from jointmatrix.frontend.tracing import NeedsUnrolling, collective, constant, current, describe
from jointmatrix.ir.messages import Replacement

MAX_CALL_DEPTH = 32

_BINARY = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.LShift: "shl", ast.RShift: "shr", ast.BitAnd: "and", ast.BitOr: "or",
    ast.BitXor: "xor",
}  # fmt: skip
_COMPARISONS = {
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne", ast.Is: "is",
    ast.IsNot: "is not", ast.In: "in", ast.NotIn: "not in",
}  # fmt: skip
_REMEDIES = {
    ast.MatMult: "use jm.mad",
    ast.Nonlocal: "return the value",
    ast.Global: "write to an array",
}


class Closure:
    """A Python function. Calling it inlines it."""

    def __init__(
        self,
        name: str,
        file: str,
        definition: Callable[[], Definition],
        frame: Frame,
        defaults: dict[str, Any],
    ) -> None:
        self.__name__, self.file, self.definition = name, file, definition
        self.frame, self.defaults = frame, defaults

    def signature(self) -> Signature:
        args = self.definition().args
        groups = (
            (args.posonlyargs, Parameter.POSITIONAL_ONLY),
            (args.args, Parameter.POSITIONAL_OR_KEYWORD),
            ([args.vararg] if args.vararg else [], Parameter.VAR_POSITIONAL),
            (args.kwonlyargs, Parameter.KEYWORD_ONLY),
            ([args.kwarg] if args.kwarg else [], Parameter.VAR_KEYWORD),
        )
        defaults = defaultdict(lambda: Parameter.empty, self.defaults)
        return Signature([Parameter(x.arg, kind, default=defaults[x.arg]) for xs, kind in groups for x in xs])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        signature = self.signature()
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise CompileError(
                f"{self.__name__}({', '.join(signature.parameters)}) cannot take "
                f"{len(args) + len(kwargs)} arguments like this: {error}"
            ) from None
        bound.apply_defaults()
        return self.inline(bound.arguments)

    def inline(self, arguments: dict[str, Any]) -> Any:
        tracer, node, frame = current(), self.definition(), Frame(self.frame)
        if tracer.depth >= MAX_CALL_DEPTH:
            raise CompileError(f"calls are inlined, and these nest past the limit of {MAX_CALL_DEPTH}")
        frame.update(arguments)
        reader = Interpreter(self.file, frame, tracer.location if tracer.depth else None)
        tracer.depth += 1
        try:
            return reader.visit(node.body) if isinstance(node, ast.Lambda) else reader.run(node.body)
        finally:
            tracer.depth -= 1


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(function, DType):
        function = partial(matrices.convert, dtype=function)
    if not callable(function):
        raise CompileError(f"{describe(function)} cannot be called in a kernel")
    return function(*args, **kwargs)


@dataclass
class _Bind:
    """A step of an unrolled loop."""

    target: ast.expr
    value: Any


def _returns(node: ast.AST) -> bool:
    inner = (
        child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.FunctionDef | ast.expr)
    )
    return isinstance(node, ast.Return) or any(map(_returns, inner))


def _unsupported(node: ast.AST) -> CompileError:
    remedy = _REMEDIES.get(type(node), "see the supported subset in docs/reference/language.md")
    return CompileError(f"Python's {type(node).__name__} syntax is not part of the kernel language; {remedy}")


class Interpreter:
    """A statement's method may return statements to run in its place."""

    def __init__(self, file: str, frame: Frame, caller: Location | None) -> None:
        self.file, self.frame, self.caller = file, frame, caller

    def visit(self, node: Any, *more: Any) -> Any:
        tracer = current()
        outer, tracer.location = tracer.location, Location(self.file, node.lineno, self.caller)
        try:
            tracer.spend()
            method = getattr(self, "visit_" + type(node).__name__, None)
            if method is None:
                raise _unsupported(node)
            return method(node, *more)
        except CompileError as error:
            error.location = error.location or tracer.location
            raise
        except (TypeError, ValueError, ArithmeticError, IndexError) as error:  # a bad constant, or a bad call
            raise CompileError(str(error), tracer.location) from error
        finally:
            tracer.location = outer

    def run(self, statements: Iterable[ast.stmt | _Bind]) -> Any:
        """Runs statements to their end or to a `return`, whose value it gives."""
        todo = deque(statements)
        while todo:
            statement = todo.popleft()
            if isinstance(statement, _Bind):
                self.assign(statement.target, statement.value)
            elif isinstance(statement, ast.Return):
                return statement.value and self.visit(statement.value)
            else:
                outcome = (
                    self.visit(statement, todo) if isinstance(statement, ast.If) else self.visit(statement)
                )
                if isinstance(outcome, tuple):
                    return outcome[0]
                todo.extendleft(reversed(outcome or ()))
        return None

    # Statements

    def visit_Pass(self, node: ast.Pass) -> None:
        pass

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Assert(self, node: ast.Assert) -> None:
        if __debug__:
            message = [node.msg] if node.msg else []
            flow.branch(self.visit(node.test), lambda: None, lambda: log.fail(*map(self.visit, message)))

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        for target in node.targets:
            self.assign(target, value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.visit(node.value))

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Subscript):
            container, key = self.subscript(node.target)
            value = self.combine(node.op, operators.get_item(container, key), self.visit(node.value))
            operators.set_item(container, key, value)
            return
        old, change = self.visit(node.target), self.visit(node.value)
        if isinstance(old, List):
            raise CompileError("a list cannot be extended in place; write x = x + [...]")
        self.assign(node.target, self.combine(node.op, old, change))

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            flow.write(self.frame, target.id, value)
        elif isinstance(target, ast.Subscript):
            operators.set_item(*self.subscript(target), value)
        elif isinstance(target, ast.Tuple | ast.List):
            values = items(value)
            if len(values) != len(target.elts):
                raise CompileError(f"cannot unpack {len(values)} values into {len(target.elts)} names")
            for part, item in zip(target.elts, values):
                self.assign(part, item)
        else:
            raise _unsupported(target)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        if node.decorator_list:
            raise CompileError("a function inside a kernel takes no decorator")
        flow.write(self.frame, node.name, self.visit_Lambda(node))

    def visit_If(self, node: ast.If, rest: Sequence[ast.stmt | _Bind]) -> list[ast.stmt] | tuple[Any] | None:
        """A run-time `if` that returns takes the rest of the function into both arms, and gives (result,)."""
        condition = scalars.truth(self.visit(node.test))
        if isinstance(condition, bool):
            return node.body if condition else node.orelse
        returns = _returns(node)
        tail = [*rest] if returns else []
        result = flow.branch(
            condition, lambda: self.run(node.body + tail), lambda: self.run(node.orelse + tail)
        )
        return (result,) if returns else None

    def visit_While(self, node: ast.While) -> None:
        if node.orelse or _returns(node):
            raise CompileError("a while loop can have no else and no return; leave it with break")
        turn = jumps.Body(node)
        flow.while_loop(lambda: self.visit(node.test), lambda: self.take(turn))

    def take(self, turn: jumps.Body) -> Any:
        """Runs a turn of a run-time loop, and gives whether it ended without a `break`."""
        self.run(turn.statements)
        return self.frame[turn.goes_on] if turn.breaks else True

    def visit_For(self, node: ast.For) -> list[ast.stmt | _Bind] | None:
        """A loop over a range is unrolled only if its body cannot be compiled otherwise."""
        over = self.visit(node.iter)
        if node.orelse:
            raise CompileError("a for loop can have no else")
        turn = jumps.Body(node)
        if turn.breaks and isinstance(over, Tiles | Parallel):
            raise CompileError(f"the turns of {over} have no order, so there is no break; use continue")

        def body(index: Any) -> Any:
            if _returns(node):
                raise NeedsUnrolling("a run-time loop cannot return; keep the result in a variable")
            self.assign(node.target, index)
            return self.take(turn)

        if isinstance(over, Tiles):
            over.loop(body)
            return None
        if isinstance(over, Parallel):
            collective("parallel")
            flow.counted_loop("parallel", [over.count], body)
            return None
        if isinstance(over, Range) and (over.known() is None or (over.known() or ())[1:]):
            try:
                flow.range_loop([over.start, over.stop, over.step], body)
                return None
            except NeedsUnrolling as error:
                known = over.known()
                if known is None:
                    raise
                if known[MAX_UNROLLED:]:
                    limit = f"(the loop around it passes the limit of {MAX_UNROLLED} turns for unrolling)"
                    raise NeedsUnrolling(
                        f"{error.args[0].partition(' (the loop')[0]} {limit}", error.location
                    ) from None
        return turn.unrolled([_Bind(node.target, x) for x in items(over)])

    # Expressions

    def visit_Constant(self, node: ast.Constant) -> Any:
        if not isinstance(node.value, int | float | str | None):
            raise CompileError(f"a kernel cannot use the constant {node.value!r}")
        return node.value

    def visit_JoinedStr(self, node: ast.JoinedStr) -> Any:
        return log.text([self.visit(part) for part in node.values])

    def visit_FormattedValue(self, node: ast.FormattedValue) -> Replacement:
        spec = self.visit(node.format_spec) if node.format_spec else ""
        if not isinstance(spec, str):
            raise CompileError("the format in an f-string must be known at compile time")
        return Replacement(self.visit(node.value), node.conversion not in (-1, ord("s")), spec)

    def visit_Name(self, node: ast.Name) -> Any:
        frame: Frame | None = self.frame
        while frame is not None:
            if node.id in frame:
                return flow.usable(frame[node.id], node.id)
            frame = frame.parent
        raise CompileError(f"the name {node.id!r} is not defined")

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        return operators.attribute(self.visit(node.value), node.attr)

    def subscript(self, node: ast.Subscript) -> tuple[Any, Any]:
        container = self.visit(node.value)
        for index in getattr(node.slice, "elts", [node.slice]) if arrays.is_indexable(container) else ():
            for part in (index.lower, index.upper) if isinstance(index, ast.Slice) else [index]:
                match part:
                    case ast.UnaryOp(ast.USub(), ast.Constant()):
                        raise CompileError(
                            "an array's indices do not count from the end; subtract from its .shape"
                        )
        return container, self.visit(node.slice)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        return operators.get_item(*self.subscript(node))

    def visit_Slice(self, node: ast.Slice) -> slice:
        return slice(*(part and self.visit(part) for part in (node.lower, node.upper, node.step)))

    def spread(self, nodes: Sequence[ast.expr]) -> Iterator[Any]:
        for node in nodes:
            yield from items(self.visit(node.value)) if isinstance(node, ast.Starred) else [self.visit(node)]

    def visit_Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(self.spread(node.elts))

    def visit_List(self, node: ast.List) -> List:
        return List(self.spread(node.elts))

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> List:
        inner = Interpreter(self.file, Frame(self.frame), self.caller)

        def generate(clauses: Sequence[ast.comprehension]) -> Iterator[Any]:
            if not clauses:
                yield inner.visit(node.elt)
                return
            for item in items(inner.visit(clauses[0].iter)):
                inner.assign(clauses[0].target, item)
                if all(constant(inner.visit(test), "a comprehension's condition") for test in clauses[0].ifs):
                    yield from generate(clauses[1:])

        return List(generate(node.generators))

    visit_GeneratorExp = visit_ListComp

    def visit_Lambda(self, node: Definition) -> Closure:
        args = node.args
        named = [*zip(reversed(args.posonlyargs + args.args), reversed(args.defaults))]
        defaults = {
            x.arg: self.visit(value)
            for x, value in [*named, *zip(args.kwonlyargs, args.kw_defaults)]
            if value
        }
        return Closure(getattr(node, "name", "lambda"), self.file, lambda: node, self.frame, defaults)

    def visit_Call(self, node: ast.Call) -> Any:
        function, args = self.visit(node.func), [*self.spread(node.args)]
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.visit(keyword.value)
            kwargs.update({keyword.arg: value} if keyword.arg else value)
        return call(function, *args, **kwargs)

    def combine(self, operator: ast.operator, x: Any, y: Any) -> Any:
        if type(operator) not in _BINARY:
            raise _unsupported(operator)
        return operators.binary(_BINARY[type(operator)], x, y)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return self.combine(node.op, self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        x = self.visit(node.operand)
        if isinstance(node.op, ast.Not):
            return operators.negate(x)
        if isinstance(node.op, ast.UAdd):
            return x
        return operators.unary("neg" if isinstance(node.op, ast.USub) else "invert", x)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        return flow.branch(
            self.visit(node.test), lambda: self.visit(node.body), lambda: self.visit(node.orelse)
        )

    def visit_BoolOp(self, node: ast.BoolOp, start: int = 0) -> Any:
        x = self.visit(node.values[start])
        if start == len(node.values) - 1:
            return x
        arms = (lambda: self.visit_BoolOp(node, start + 1), lambda: x)
        return flow.branch(x, *(arms if isinstance(node.op, ast.And) else arms[::-1]))

    def visit_Compare(self, node: ast.Compare) -> Any:
        def chain(left: Any, link: int) -> Any:
            right = self.visit(node.comparators[link])
            result = operators.compare(_COMPARISONS[type(node.ops[link])], left, right)
            if link == len(node.ops) - 1:
                return result
            return flow.branch(result, lambda: chain(right, link + 1), lambda: False)

        return chain(self.visit(node.left), 0)
