"""A task as an op: its sizes are dims, its random draws are tensors, and its model is the truth."""

import copy
import functools
import math
import operator
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map, tree_map_only

from kernfuzz.backends.references import Inputs
from kernfuzz.backends.references.torch_framework import FRAMEWORK, Confined
from kernfuzz.backends.tasks.instance import BUILD_SEED, Instance, Sizes, seeded, tensors_in
from kernfuzz.backends.tasks.plan import Argument, is_constant, plan_of
from kernfuzz.backends.tasks.scaling import AFFORDABLE
from kernfuzz.backends.tasks.source import read_reference
from kernfuzz.backends.torch_truth.dtypes import name_of
from kernfuzz.declare.inputs import AnyInput, Choice, Derived, Seed, Tensor
from kernfuzz.declare.op import op
from kernfuzz.declare.sizes import Dim
from kernfuzz.errors import rejected, short_path
from kernfuzz_oracles import FLOAT_DTYPES, Discard

SEED, PARAMETERS, INITIAL, TRAINED = "seed", "parameters", "initial", "trained"
# A case has at most so many times the elements of the base.
GROWTH = 2
KEPT_INSTANCES = 4
# How far training is taken to have moved a parameter that starts as a constant.
TRAINED_SPREAD = 0.25

Key = tuple[tuple[int, ...], str]  # the sizes, and the state of the parameters


class Task:
    def __init__(self, path: Path) -> None:
        sys.path.append(str(path.resolve().parent))
        self.reference = read_reference(path.resolve())
        self.plan = plan = plan_of(self.reference)
        self.instance = functools.lru_cache(KEPT_INSTANCES)(self._instance)
        self._template = functools.lru_cache(KEPT_INSTANCES)(self._accepted_inputs)
        self.dtype = next((each.dtype for each in plan.arguments if each.dtype in FLOAT_DTYPES), "float32")
        self.max_elements = GROWTH * max(plan.elements, math.prod(plan.base.values()))
        self._dims = {name: self._dim(name) for name in plan.base}
        inputs: dict[str, AnyInput] = {each.name: self._input(each) for each in plan.arguments}
        if any(each.axes is None for each in plan.arguments):
            inputs[SEED] = Seed()
        if plan.has_constant_parameters:
            inputs[PARAMETERS] = Choice(INITIAL, TRAINED)

        def truth(**inputs: Any) -> Any:
            model, arguments = self.instance(self.key(inputs)).model, self.arguments(inputs)
            arrays = {each.name: inputs[each.name] for each in plan.arguments}
            return FRAMEWORK.as_truth(lambda **given: model(*self._filled(arguments, given)))(**arrays)

        truth.__name__ = short_path(path.resolve())  # a finding's replay command needs it
        self.op = op(**inputs, **self._dims)(truth)
        self.op.screen = lambda inputs: self._screen(self.key(inputs))

    def _dim(self, name: str) -> Dim:
        ranges = self.plan.ranges
        return Dim(name, *ranges[name]) if name in ranges else Dim.of(name, self.plan.base[name])

    def _input(self, argument: Argument) -> AnyInput:
        if argument.axes is None:
            return Derived(functools.partial(self._derived, argument.name))
        shape = []
        for factor, names in argument.axes:
            terms: list[Any] = [*([factor] if factor != 1 or not names else []), *map(self._dims.get, names)]
            shape.append(functools.reduce(operator.mul, terms))
        return Tensor(*shape, dtype=None if argument.dtype == self.dtype else argument.dtype)

    def key(self, inputs: Inputs) -> Key:
        return tuple(inputs[name] for name in self.plan.base), inputs.get(PARAMETERS, INITIAL)

    def _instance(self, key: Key) -> Instance:
        instance = Instance(self.reference, dict(zip(self.plan.base, key[0], strict=True)))
        if key[1] == TRAINED:
            with torch.no_grad(), seeded(BUILD_SEED):
                for parameter in filter(is_constant, instance.model.parameters()):
                    parameter += TRAINED_SPREAD * torch.randn_like(parameter)
                for name, buffer in instance.model.named_buffers():
                    if name.endswith("running_mean"):
                        buffer += TRAINED_SPREAD * torch.randn_like(buffer)
                    elif name.endswith("running_var"):
                        buffer *= torch.exp(TRAINED_SPREAD * torch.randn_like(buffer))
        return instance

    def _accepted_inputs(self, key: Key) -> list[Any]:
        """The task's own, once a copy of the model has run on them: a run may change a model's buffers."""
        instance = self.instance(key)
        model, mode = copy.deepcopy(instance.model), instance.mode
        mode.elements = mode.work = 0
        inputs = instance.inputs()
        with torch.no_grad(), mode:
            model(*inputs)
        # The caps on a case know its inputs and the product of its sizes, and an output may outgrow both.
        if mode.elements > AFFORDABLE.elements or mode.work > AFFORDABLE.work:
            raise Discard("implied, as the reference is too large to judge at these sizes")
        return inputs

    def _screen(self, key: Key) -> None:
        try:
            self._template(key)
        except (MemoryError, Discard):
            raise
        except Exception as error:
            raise rejected(error) from None

    def own_arrays(self, sizes: Sizes, seed: int) -> dict[str, np.ndarray]:
        """What `get_inputs` gives."""
        tensors = tensors_in(self.instance(self.key(sizes)).inputs(seed))
        return {
            each.name: FRAMEWORK.to_numpy(t) for each, t in zip(self.plan.arguments, tensors, strict=True)
        }

    def result_at(self, sizes: Sizes) -> Any:
        """On its own inputs, from a model of its own, whose buffers a run may change."""
        instance = self._instance(self.key(sizes))
        return instance.forward(instance.inputs())

    def _derived(self, _name: str, /, **known: Any) -> np.ndarray:
        self._screen(self.key(known))
        return self.own_arrays(known, known[SEED])[_name]

    def _filled(self, template: list[Any], inputs: Inputs) -> list[Any]:
        names = (each.name for each in self.plan.arguments)
        return list(tree_map_only(torch.Tensor, lambda _: inputs[next(names)], template))

    def arguments(self, inputs: Inputs) -> list[Any]:
        """Those of `forward`, with the task's own tensors."""
        return self._template(self.key(inputs))

    def spelled(self, inputs: Inputs, spell: Callable[[Any], str]) -> Any:
        """The constructor's arguments, the parameters and `forward`'s arguments, with each leaf as text.

        `spell` gets a tensor as a numpy array.
        """
        instance = self.instance(self.key(inputs))
        forward = self._filled(self.arguments(inputs), inputs)
        parts = instance.arguments(), dict(instance.model.state_dict()), forward
        return tree_map(spell, tree_map_only(torch.Tensor, lambda t: FRAMEWORK.to_numpy(t.detach()), parts))

    def call(self, model: Any, inputs: Inputs) -> Any:
        with torch.no_grad():
            return model(*self._filled(self.arguments(inputs), inputs))

    @classmethod
    def form_of(cls, result: Any) -> str:
        """In words, all of a result that KernelBench's own comparison needs, but for shapes and values."""
        if isinstance(result, torch.Tensor):
            return f"a {name_of(result.dtype)} tensor"
        if isinstance(result, Mapping):
            return "{" + ", ".join(f"{key}: {cls.form_of(result[key])}" for key in sorted(result)) + "}"
        if isinstance(result, tuple | list):
            return f"({', '.join(map(cls.form_of, result))})"
        return f"an object of type {type(result).__name__}"

    def device_of(self, inputs: Inputs) -> Any:
        return inputs[self.plan.arguments[0].name].device

    def run_reference(self, **inputs: Any) -> Any:
        """As a kernel: in the case's dtype, and on its device."""
        model = copy.deepcopy(self.instance(self.key(inputs)).model).to(device := self.device_of(inputs))
        with Confined(device):
            return self.call(model, inputs)
