"""A fault in what `kernfuzz check` is given gets a sentence, and no candidate is blamed."""

from types import SimpleNamespace

import pytest

RIGHT = {"right": ("", "")}
RESULT = "torch.softmax(x, -1) * self.gain"


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["right.py", "task.py"], "defines no Model and no get_inputs; it has ModelNew"),
        (["task.py", "missing.py"], "no such file: missing.py"),
        (["task.py", "other"], "other is not a Python file"),
        (["task.py", "right.py", "other/right.py"], "would both be named 'right'"),
        (["other/right.py", "right.py"], "other/right.py is not Python: SyntaxError"),
    ],
)
def test_files_that_cannot_be_checked(kernfuzz, write_task, files, words):
    write_task(kernfuzz.path, RIGHT)
    kernfuzz.write("def", "other/right.py")
    result = kernfuzz("check", *files)
    assert (result.code, result.json["targets"]) == (2, [])
    assert words in result.output and "Traceback" not in result.output


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ((RESULT, "x @ torch.ones(3, 3, 3)"), "the reference task.py raised RuntimeError"),
        ((RESULT, "nn.functional.dropout(x, 0.5)"), "the reference is random"),
        ((RESULT, "x.reshape(4096, 2048)"), "cannot be scaled down"),
    ],
)
def test_a_task_at_fault_leaves_every_candidate_unknown(kernfuzz, write_task, change, words):
    result = kernfuzz("check", *write_task(kernfuzz.path, RIGHT | {"second": ("", "")}, change))
    assert result.code == 2
    assert [(each["verdict"], words in each["reason"]) for each in result.json["targets"]] == [
        ("unknown", True)
    ] * 2, result.output


def test_a_launch_inside_an_op_of_torch_is_not_the_candidate_s():
    from kernfuzz.backends.tasks.launches import has_own_launch

    def events(*names):
        """Each encloses the next, as torch's profiler gives them."""
        found = [None]
        for name in names:
            found.append(SimpleNamespace(name=name, cpu_parent=found[-1]))
        return found[1:]

    assert has_own_launch(events("cuLaunchKernelEx"))
    assert has_own_launch(events("aten::add", "cudaLaunchKernel") + events("mine", "cudaLaunchKernel"))
    assert not has_own_launch(events("aten::linear", "inner", "cudaLaunchKernel"))
    assert not has_own_launch(events("cudaMemcpyAsync"))
