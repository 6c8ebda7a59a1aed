"""Print docs/api.md, from the docstrings of the public names and the help of the commands: `make docs`."""

import inspect
import re
import sys

import typer

import kernfuzz
import kernfuzz_oracles
from kernfuzz.cli.commands import app
from kernfuzz.declare.op import Op
from kernfuzz.declare.sizes import Expression
from kernfuzz.declare.target import Target
from kernfuzz_targets import ops

HEAD = """\
# API reference

Every public name and command. Whatever is not on this page, in [Commands](commands.md) or among the
[stored formats](formats.md) may change. `make docs` writes this page from the docstrings, so edit those.

- [`kernfuzz`](#kernfuzz), imported as `kf`: declaring ops and targets. A bad argument raises
  `kf.DeclarationError` at once.
- [`kernfuzz_oracles`](#kernfuzz_oracles): the judge by itself, which needs only numpy.
- [`kernfuzz_targets.ops`](#kernfuzz_targetsops): ready-made ops.
- [The command line](#the-command-line)"""

# A line of a docstring that describes parameters, such as "low, high: the bounds".
PARAMETER = re.compile(r"^(\w+(?:, \w+)*): ", re.MULTILINE)
# `misplaced` is there only for its error message.
UNSEEN = ("self", "misplaced")


def prose(thing):
    text = inspect.getdoc(thing)
    if not text:
        raise SystemExit(f"{thing!r} is public, and needs a docstring")
    return PARAMETER.sub(lambda match: f"- `{match[1].replace(', ', '`, `')}`: ", text).replace(
        "\n    ", "\n  "
    )


def call(name, function):
    """Without annotations, whose text differs between versions of Python."""
    if isinstance(function, type) and issubclass(function, BaseException):
        return f"`{name}`"
    listed = [each for each in inspect.signature(function).parameters.values() if each.name not in UNSEEN]
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in listed])
    return f"`{name}{bare}`"


def methods(label, kind, names):
    for name in names:
        member = getattr(kind, name)
        used = f"`{label}.{name}`" if isinstance(member, property) else call(f"{label}.{name}", member)
        yield f"{used}: {prose(member)}"


def entry(name, thing):
    yield f"### {name}"
    if not callable(thing):
        yield f"`{thing!r}`"
        return
    # The oracles' results are only ever returned, so how they are made is of no use.
    if name not in ("Comparison", "Evaluation", "Expected"):
        yield call(name, thing)
    yield prose(thing)
    if isinstance(thing, type):
        kinds = (property, classmethod, type(entry))
        own = [key for key, value in vars(thing).items() if isinstance(value, kinds) and key[0] != "_"]
        yield from methods(name, thing, [key for key in own if getattr(thing, key).__doc__])
    elif name == "kf.op":
        yield from methods("@op", Op, ["vjp", "check", "relation"])
    elif name == "kf.target":
        yield from methods("@target", Target, ["backward", "check", "relation"])


def size(axis):
    if isinstance(axis, Expression):
        return f"{size(axis.left)} {axis.symbol} {size(axis.right)}".replace(" * ", "·")
    return f"*{axis.name}" if isinstance(axis, kernfuzz.Shape) else getattr(axis, "name", str(axis))


def op_row(name, op):
    def described(label, spec):
        if isinstance(spec, kernfuzz.Choice):
            return f"`{label}` ({' or '.join(map(str, spec.values))})"
        shape = f" [{', '.join(map(size, spec.shape))}]" if hasattr(spec, "shape") else ""
        integers = isinstance(spec, kernfuzz.Indices | kernfuzz.Offsets)
        return f"`{label}{shape}`" + (f" ({spec.dtype})" if integers else "")

    def bounds(dim):
        if isinstance(dim, kernfuzz.Shape):
            return f"{dim.name} has {dim.rank.lo}–{dim.rank.hi} axes of {dim.axes[0].lo}–{dim.axes[0].hi}"
        return f"{dim.name} {dim.lo}–{dim.hi}"

    inputs = ", ".join(described(*each) for each in op.inputs.items())
    return [f"`{name}`", prose(op.truth.function), inputs, "; ".join(map(bounds, op.dims.values()))]


def table(header, rows):
    lines = [
        " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) for row in [header, *rows]
    ]
    return "\n".join([f"| {lines[0]} |", "|---" * len(header) + "|", *(f"| {line} |" for line in lines[1:])])


def flag_row(parameter):
    if parameter.param_type_name == "argument":
        return [f"`{parameter.metavar or parameter.name.upper()}`", parameter.help or ""]
    value = "" if parameter.is_flag else f" {parameter.metavar or parameter.name.upper()}"
    flags = ", ".join(f"`{flag}{value}`" for flag in parameter.opts + parameter.secondary_opts)
    shown = parameter.default not in (None, False) and "efault" not in (parameter.help or "")
    return [flags, (parameter.help or "") + (f" Default: {parameter.default}." if shown else "")]


def commands(command, words):
    yield f"### {' '.join(words)}" if words[1:] else "## The command line"
    yield inspect.cleandoc(command.help)
    if rows := [flag_row(each) for each in command.params if not getattr(each, "hidden", False)]:
        yield table(["argument", "meaning"], rows)
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from commands(inner, [*words, name])


def paragraphs():
    yield HEAD
    yield "## kernfuzz"
    for name in sorted(kernfuzz.__all__, key=str.lower):
        yield from entry(f"kf.{name}", getattr(kernfuzz, name))
    yield "## kernfuzz_oracles"
    shared = sorted(set(kernfuzz_oracles.__all__) & set(kernfuzz.__all__), key=str.lower)
    yield f"It also has these, as above: {', '.join(f'`{name}`' for name in shared)}."
    for name in sorted(set(kernfuzz_oracles.__all__) - set(shared), key=str.lower):
        yield from entry(name, getattr(kernfuzz_oracles, name))
    yield "## kernfuzz_targets.ops"
    yield prose(ops)
    yield table(
        ["op", "meaning", "inputs", "dims"], [op_row(name, getattr(ops, name)) for name in ops.__all__]
    )
    yield from commands(typer.main.get_command(app), ["kernfuzz"])


if __name__ == "__main__":
    sys.stdout.buffer.write(("\n\n".join(paragraphs()) + "\n").encode())
