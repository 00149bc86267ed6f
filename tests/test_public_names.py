"""What the manual shows is kept. `python tests/test_public_names.py` records what it has gained."""

import inspect
import re
from operator import attrgetter
from pathlib import Path

import typer
from torch import nn

import jointmatrix as jm
from jointmatrix.cli.main import app

ROOT = Path(__file__).parent.parent
SNAPSHOT = ROOT / "tests/data/public_names.txt"


@jm.kernel
def nothing():
    pass


def described(name, x):
    """A line for each parameter, so that a new optional one changes no other line."""
    if not (inspect.isroutine(x) or inspect.isclass(x)):
        return [name]
    lines = [f"{name}()"]
    if inspect.isclass(x) and f"`{x.__name__}(" not in page("api"):
        return [name]
    parameters = [p for p in inspect.signature(x).parameters.values() if p.name != "self"]
    for index, p in enumerate(parameters):
        place = f"{index}, {p.kind.description}" if p.kind <= p.VAR_POSITIONAL else p.kind.description
        lines.append(f"{name}({p.replace(annotation=p.empty)}): {place}")
    required = [
        p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    lines[0] += f" requires {', '.join(required) or 'nothing'}"
    return lines


def page(name):
    return next(ROOT.glob(f"docs/**/{name}.md")).read_text()


def reference():
    """Each name in the reference, and the attributes that its row lists."""
    text, found = page("api"), {}
    for name in [*jm.__all__, *(f"torch.{name}" for name in jm.torch.__all__)]:
        if re.search(rf"`{name}[`(]", text):
            found[f"jm.{name}"] = x = attrgetter(name)(jm)
            row = re.search(rf"\[`{name}[`(].*", text)
            attributes = re.findall(r"`\.(\w+)", row[0]) if row and inspect.isclass(x) else []
            found |= {f"jm.{name}.{key}": getattr(x, key) for key in attributes}
    return found


def results():
    """The attributes of objects whose classes have no public name, if their page shows them."""
    linear, conv = jm.torch.convert(nn.Sequential(nn.Linear(1, 1), nn.Conv2d(1, 1, 1)))
    sparse = jm.torch.convert(nn.Linear(1, 1), sparse=True)
    hooks = "".join(re.findall(r"`on_\w+", section("pytorch", "Hooks")))
    for name, x, text in [
        ("<kernel>", nothing, "".join(re.findall(r"`kernel\.\w+", page("devices")))),
        ("<compiled>", nothing.compile(target="sm_90"), page("devices")),
        ("<instruction>", jm.instructions("sm_90")[0], section("language", "Pinning an instruction")),
        ("<converted Linear>", linear, hooks),
        ("<converted Conv2d>", conv, hooks),
        ("<sparse Linear>", sparse, hooks + "`weight`"),
    ]:
        shown = re.findall(r"`(?:\w*\.)?([a-z]\w*)", text)
        yield from ((f"{name}.{key}", getattr(x, key)) for key in shown if hasattr(x, key))


def section(name, heading):
    return page(name).partition(f"# {heading}\n")[2].partition("\n#")[0]


def commands():
    shown = re.findall(r"(?<![\w-])--?[a-z][\w-]*", page("command") + page("search"))
    for name, command in typer.main.get_command(app).commands.items():
        yield f"jointmatrix {name}"
        yield from (f"jointmatrix {name} {x}" for p in command.params for x in p.opts if x in shown)


def surface():
    found = reference() | dict(results())
    return {*(line for name, x in found.items() for line in described(name, x)), *commands()}


def recorded():
    return {*SNAPSHOT.read_text().splitlines()}


def test_nothing_is_removed_or_changed():
    assert sorted(recorded() - surface()) == []


def test_all_that_the_manual_shows_is_recorded():
    assert sorted(surface() - recorded()) == [], "run this file as a script"


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(recorded() | surface())))
