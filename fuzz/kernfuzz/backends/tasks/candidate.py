"""A candidate as a target. Its file is imported by its first call, which so answers for the import too."""

import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch

from kernfuzz.backends.references import Inputs
from kernfuzz.backends.tasks.instance import BUILD_SEED, seeded
from kernfuzz.backends.tasks.source import CANDIDATE
from kernfuzz.backends.tasks.task import KEPT_INSTANCES, TRAINED, Key, Task
from kernfuzz.backends.watching import watches
from kernfuzz.declare.arguments import Function
from kernfuzz.declare.options import skip
from kernfuzz.declare.target import Target, target
from kernfuzz_oracles import Precision

# `tl.dot` and torch's own convolutions round to tf32 unless they are told not to.
PRECISION = Precision(matmul="tf32")


def _shapes(model: Any) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in model.state_dict().items()}


def _own_values(model: Any, reference: Any) -> list[str]:
    theirs = reference.state_dict()
    own = {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    return [name for name, value in own.items() if not torch.equal(value.cpu(), theirs[name])]


def _holds_only(model: Any, reference: Any) -> bool:
    """Whether it has the reference's parameters and nothing that it could have computed from them."""
    loose = any(isinstance(v, torch.Tensor) for module in model.modules() for v in vars(module).values())
    buffers = [dict(each.named_buffers()).keys() for each in (model, reference)]
    return not loose and buffers[0] == buffers[1] and _shapes(model) == _shapes(reference)


class Candidate:
    def __init__(self, task: Task, path: Path) -> None:
        self.task, self.path = task, path.resolve()
        self._model = functools.lru_cache(KEPT_INSTANCES)(self._built)

    @functools.cached_property
    def model_class(self) -> Any:
        spec = importlib.util.spec_from_file_location(f"kernfuzz_candidate_{id(self):x}", self.path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(self.path.parent))
        spec.loader.exec_module(module)
        return getattr(module, CANDIDATE)

    def _built(self, key: Key, device: Any) -> tuple[Any, list[str]]:
        """The model, and the parameters that it had initialised in another way than the reference."""
        instance, model_class = self.task.instance(key), self.model_class
        arguments = instance.arguments()
        with seeded(BUILD_SEED):
            model = model_class(*arguments)
        if not isinstance(model, torch.nn.Module):
            return model, []
        if key[1] == TRAINED and not _holds_only(model, instance.model):
            skip("trained parameters, as its tensors are not the reference's by name and shape")
        # With the same names they are the same parameters, in whatever order they were drawn.
        replaced = []
        if _shapes(model) == _shapes(instance.model):
            replaced = [] if key[1] == TRAINED else _own_values(model, instance.model)
            model.load_state_dict(instance.model.state_dict())
        return model.to(device), replaced

    def run(self, inputs: Inputs) -> Any:
        try:
            model, replaced = self._model(self.task.key(inputs), self.task.device_of(inputs))
            for watch in watches if replaced else ():
                watch.warnings.add(
                    f"it initialises {', '.join(replaced)} otherwise than the task, whose values it was given"
                )
            return self.task.call(model, inputs)
        except ImportError as error:  # which in a target of the user's own is a fault of the installation
            raise RuntimeError(f"{type(error).__name__}: {error}") from error

    def __call__(self, **inputs: Any) -> Any:
        return self.run(inputs)


def candidate_target(task: Task, path: Path) -> Target:
    declared = target(
        task.op,
        backend="torch",
        name=path.stem,
        dtypes=[task.dtype],
        requires="cuda",
        mutates=[each.name for each in task.plan.arguments if each.mutated],
        precision=PRECISION,
        default_stream=True,  # a task runs on no other, and most candidates launch with no stream named
        max_elements=task.max_elements,
    )(Candidate(task, path))
    declared.file, declared.reference = str(path.resolve()), Function.of(task.run_reference, "the reference")
    return declared
