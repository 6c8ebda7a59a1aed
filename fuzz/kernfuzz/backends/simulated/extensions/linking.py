"""Linking an extension's objects to our stand-ins, so that its source and torch's headers need no change."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernfuzz.backends.simulated.extensions import cache, compiling, toolchain
from kernfuzz.backends.simulated.extensions.toolchain import TORCH

LIBRARY = "extension.so"
# torch's inline functions that `native/tensors.cpp` replaces.
_REPLACED = {
    "_ZNK2at10TensorBase7is_cudaEv": "kernfuzz_is_cuda",
    "_ZNK2at10TensorBase6is_cpuEv": "kernfuzz_is_cpu",
    "_ZNK2at10TensorBase6deviceEv": "kernfuzz_device",
    "_ZNK2at10TensorBase10get_deviceEv": "kernfuzz_get_device",
    "_ZNK2at10TensorBase14const_data_ptrEv": "kernfuzz_const_data",
    "_ZNK2at10TensorBase16mutable_data_ptrEv": "kernfuzz_mutable_data",
    "_ZNK2at6Tensor4typeEv": "kernfuzz_type",
    "_ZN3c104impl18getDeviceGuardImplENS_10DeviceTypeE": "kernfuzz_guard",
}
# The rest are told by their signatures.
OF_CUDA = re.compile(
    r"(__cuda|cuda|cu|cublas(Lt)?|cudnn|cusparse(Lt)?|cusolver|cufft|curand|nccl|nvrtc|nvml)[A-Z]\w*$"
    r"|(at|c10)::cuda::|at::CUDA"
)
_GIVES_DATA = re.compile(r"[^(]*at::TensorBase::\w*data_ptr<")
_TAKES_DEVICE = re.compile(
    r"at::_ops::(?!_assert)\w+::call\((?=.*c10::Device)(?=.*c10::ScalarType)|at::tensor\(.*c10::TensorOptions"
)
_THROWS = re.compile(r"__cxa_throw$|c10::detail::torchCheckFail\(")
_CALLED_FROM_CPP = re.compile(r"PyInit_|torch::Library::")


def _symbols(objects: Sequence[Path], which: str) -> dict[str, str]:
    """The signature of each."""
    command = [toolchain.found().nm, "--extern-only", "--no-sort", which, *map(str, objects)]
    listed = (
        re.findall(r"^[\da-f ]+ [A-Za-z] (.+)", toolchain.run([*command, *more]), re.MULTILINE)
        for more in ([], ["--demangle"])
    )
    return dict(zip(next(listed), next(listed), strict=True))


def parameters_of(signature: str) -> list[str]:
    """The types in the last pair of brackets of a demangled function."""
    types, depth, end = [], 0, signature.rfind(")")
    for position in range(end - 1, -1, -1):
        letter = signature[position]
        if depth == 0 and letter in ",(":
            types.append(signature[position + 1 : end].strip())
            end = position
            if letter == "(":
                break
        else:
            depth += (letter in ">)") - (letter in "<(")
    return [each for each in reversed(types) if each]


def _wrapper(symbol: str, signature: str) -> str | None:
    """The linker sends the extension's calls to `__wrap_`, and ours of `__real_` to torch."""
    real = f"__real_{symbol}"
    if _GIVES_DATA.match(signature):
        result, types, body = "void*", ["const at::TensorBase&"], f"saw(a0); return {real}(a0);"
    elif signature == "at::TensorMaker::make_tensor()":
        result, types, body = "at::Tensor", ["void*"], f"return from_blob({real}, a0);"
    elif _THROWS.match(signature):  # all their arguments are in registers
        result, types, body = "void", ["void*"] * 4, f"throws(); {real}(a0, a1, a2, a3);"
    elif _TAKES_DEVICE.match(signature):
        result, types = "at::Tensor", parameters_of(signature)
        body = f"return placed({real}, {', '.join(f'a{position}' for position in range(len(types)))});"
    else:
        return None
    listed = ", ".join(f"{type} a{position}" for position, type in enumerate(types))
    return f"{result} {real}({listed});\n{result} __wrap_{symbol}({listed}) {{ {body} }}"


def _glue(wrappers: Sequence[str], absent: dict[str, str], may_throw: bool) -> Iterator[str]:
    yield '#include "bridge.h"' if wrappers else ""  # which takes seconds
    yield "namespace kernfuzz {\nlong long ask(const char*, const char*, ...);"
    yield f'extern const bool may_throw = {str(may_throw).lower()};\nextern "C" {{'
    yield from wrappers
    for number, (symbol, signature) in enumerate(absent.items()):
        yield f'int absent{number}() asm("{symbol}");'
        name = signature.partition("(")[0]
        yield f'int absent{number}() {{ return ask("not_modelled", "(s)", "{name}"); }}'
    yield "}}\n"


def linked(objects: Sequence[Path], flags: Sequence[str]) -> Path:
    stand_ins = compiling.compiled_of_ours('#include "stand_ins.cpp"\n')

    def build(folder: Path) -> list[str]:
        defined = _symbols([*objects, stand_ins], "--defined-only")
        wanted = sorted(_symbols(objects, "--undefined-only").items())
        wanted = [(symbol, signature) for symbol, signature in wanted if symbol not in defined]
        wrappers = {symbol: text for symbol, signature in wanted if (text := _wrapper(symbol, signature))}
        absent = {symbol: signature for symbol, signature in wanted if OF_CUDA.match(signature)}
        may_throw = any(map(_CALLED_FROM_CPP.match, [*defined, *dict(wanted).values()]))
        glue = compiling.compiled_of_ours("\n".join(_glue([*wrappers.values()], absent, may_throw)))
        libraries = ["-lc10", "-ltorch", "-ltorch_cpu", "-ltorch_python"]
        # Without -Bsymbolic, torch's own copy of a function would win over ours.
        options = [
            "-Bsymbolic-functions",
            f"-rpath={TORCH / 'lib'}",
            *(f"--wrap={each}" for each in wrappers),
        ]
        options += [f"--defsym={theirs}={ours}" for theirs, ours in _REPLACED.items()]
        command = [toolchain.found().compiler, "-shared", *map(str, (*objects, stand_ins, glue)), *flags]
        command += [
            f"-L{TORCH / 'lib'}",
            *libraries,
            *(word for each in options for word in ("-Xlinker", each)),
        ]
        toolchain.run([*command, "-o", LIBRARY], folder)
        return [__file__, *(flag for flag in flags if flag.startswith("/"))]

    return cache.folder_of("library", (objects, stand_ins, flags), build) / LIBRARY
