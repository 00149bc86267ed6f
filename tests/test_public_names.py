"""Whatever is public is kept for ever. `python tests/test_public_names.py` records what has been added."""

import inspect
from pathlib import Path

import torch
import typer

import jointmatrix as jm
from jointmatrix.cli.main import app
from jointmatrix.torch import layers, ops

SNAPSHOT = Path(__file__).parent / "data/public_names.txt"
ROW_NAMES = "name m n k a b c d op sparse saturate native layout"


@jm.kernel
def nothing():
    pass


def described(name, x):
    """A line for each parameter, so that a new optional one changes no other line."""
    if not (inspect.isroutine(x) or inspect.isclass(x)):
        return [name]
    lines = [f"{name}()"]
    if inspect.isclass(x) and issubclass(x, Exception):
        return [f"{name} is caught as {base.__name__}" for base in x.__mro__[:-2] if base.__name__[0] != "_"]
    if inspect.isclass(x) and "__init__" not in vars(x):
        return lines
    parameters = [p for p in inspect.signature(x).parameters.values() if p.name != "self"]
    for index, p in enumerate(parameters):
        place = f"{index}, {p.kind.description}" if p.kind <= p.VAR_POSITIONAL else p.kind.description
        lines.append(f"{name}({p.replace(annotation=p.empty)}): {place}")
    required = [
        p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    lines[0] += f" requires {', '.join(required) or 'nothing'}"
    return lines


def surface():
    found = {f"jm.{name}": getattr(jm, name) for name in jm.__all__}
    found |= {f"jm.torch.{name}": getattr(jm.torch, name) for name in jm.torch.__all__}
    for name, kind in [*found.items()]:
        if inspect.isclass(kind):
            found |= {f"{name}.{key}": x for key, x in vars(kind).items() if not key.startswith("_")}
    for name, x, attributes in [
        ("<kernel>", nothing, "compile"),
        ("<compiled>", nothing.compile(target="sm_90"), "llvm asm binary"),
        ("<instruction>", jm.instructions("sm_90")[0], ROW_NAMES),
        ("jm.torch.layers.Conv2d", layers.Conv2d, "on_input on_weight"),
        ("jm.torch.layers.Linear", layers.Linear, "on_input on_weight"),
        ("jm.torch.layers.SparseLinear", layers.SparseLinear, "on_input on_weight weight"),
    ]:
        found |= {f"{name}.{key}": getattr(x, key) for key in attributes.split()}
    lines = [line for name, x in found.items() for line in described(name, x)]
    lines += [
        str(getattr(torch.ops.jointmatrix, op._name).default._schema) for op in (ops.matmul, ops.conv2d)
    ]
    for name, command in typer.main.get_command(app).commands.items():
        lines += [f"jointmatrix {name}", *(f"jointmatrix {name} {x}" for p in command.params for x in p.opts)]
    return {*lines}


def recorded():
    return {*SNAPSHOT.read_text().splitlines()}


def test_nothing_is_removed_or_changed():
    assert sorted(recorded() - surface()) == []


def test_all_that_is_public_is_recorded():
    assert sorted(surface() - recorded()) == [], "if these are meant to be public, run this file as a script"


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(recorded() | surface())))
