"""Print the public surface of the installed kernfuzz as JSON. A release's `surface.json` is this output."""

import importlib
import inspect
import json

import typer

MODULES = ("kernfuzz", "kernfuzz_oracles", "kernfuzz_targets.ops")


def parameters(function):
    """Each as its name, its kind and its default. A default that is no plain value is only "given"."""

    def default(parameter):
        plain = isinstance(parameter.default, type(None) | bool | int | float | str | tuple)
        return (
            "required"
            if parameter.default is parameter.empty
            else repr(parameter.default)
            if plain
            else "given"
        )

    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [f"{each.name} {each.kind.name} {default(each)}" for each in listed]


def members(label, kind):
    for name in dir(kind):
        if not name.startswith("_") and not hasattr(BaseException, name):
            member = getattr(kind, name)
            yield f"{label}.{name}", parameters(member) if inspect.isfunction(member) else []


def names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            label, value = f"{module.__name__}.{name}", getattr(module, name)
            yield label, parameters(value.truth.function if hasattr(value, "truth") else value)
            if inspect.isclass(value):
                yield from members(label, value)


def flags(command, words):
    yield " ".join(words), [flag for parameter in command.params for flag in parameter.opts]
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, [*words, name])


def surface(app):
    from kernfuzz import config

    return {
        "names": dict(names()),
        "flags": dict(flags(typer.main.get_command(app), ["kernfuzz"])),
        "settings": list(config.KEYS),
    }


if __name__ == "__main__":
    from kernfuzz.cli.commands import app

    print(json.dumps(surface(app), indent=1))
