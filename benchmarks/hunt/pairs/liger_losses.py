"""liger-kernel's losses, each against the torch that it replaces."""

import torch
import torch.nn.functional as F
from hunting import MODERATE, hunt, normal, span, varied
from liger_kernel.ops.fused_ce_tvd import LigerFusedCETVDFunction
from liger_kernel.transformers import functional as liger

import kernfuzz as kf

ROWS, CLASSES, HIDDEN = span(1, 33), span(1, 140), span(1, 20)
IGNORED = -100
LABELS = torch.tensor([3, IGNORED, 0, 10, 3])
WEIGHTS = normal(11, grad=False).abs()
POSITIVE, UNIT = kf.Input(low=0.125, high=4), kf.Input(low=-1, high=1)
OPTIONS = ({"reduction": "mean", "label_smoothing": 0.0}, {"reduction": "sum", "label_smoothing": 0.125})


hunt(
    "liger_weighted_cross_entropy",
    liger.liger_cross_entropy,
    F.cross_entropy,
    varied({"input": normal(5, 11), "target": LABELS, "weight": WEIGHTS}, *OPTIONS),
    {"input_0": ROWS, "input_1": CLASSES},
    mutates="input",  # it keeps the gradient there
    # Strided logits are `faulty_liger_cross_entropy`.
    inputs={"input": kf.Input(contiguous=True), "weight": POSITIVE},
)


def linear_cross_entropy(input, weight, target, bias, ce_weight, **options):
    return F.cross_entropy(F.linear(input, weight, bias), target, ce_weight, **options)


# Larger values saturate the softmax, and little is judged.
LINEAR = {"input": normal(5, 7), "weight": normal(11, 7)}
hunt(
    "liger_biased_linear_cross_entropy",
    liger.liger_fused_linear_cross_entropy,
    linear_cross_entropy,
    varied(LINEAR | {"target": LABELS, "bias": normal(11), "ce_weight": WEIGHTS}, *OPTIONS),
    {"input_0": ROWS, "input_1": HIDDEN, "weight_0": CLASSES},
    inputs={"input": MODERATE, "weight": UNIT, "bias": MODERATE, "ce_weight": POSITIVE},
)

PROBABILITIES = normal(5, 11, grad=False).softmax(-1)
hunt(
    "liger_kl_div_of_probabilities",
    liger.liger_kl_div,
    F.kl_div,
    varied(
        {"input": normal(5, 11), "target": PROBABILITIES}, {"reduction": "batchmean"}, {"reduction": "none"}
    ),
    {"input_0": ROWS, "input_1": CLASSES},
    inputs={"input": kf.Input(low=-30, high=0), "target": kf.Input(low=0, high=1)},
)


def linear_kl_div(x, weight, teacher):
    """The target is a softmax, as the kernel is documented for probabilities."""
    return F.kl_div((x @ weight.T / 2).log_softmax(-1), teacher.softmax(-1), reduction="batchmean")


hunt(
    "liger_linear_kl_div",
    lambda x, weight, teacher: liger.liger_fused_linear_kl_div(
        x, weight, teacher.softmax(-1), temperature=2.0
    ),
    linear_kl_div,
    (*LINEAR.values(), normal(5, 11, grad=False)),
    {"x_0": ROWS, "x_1": HIDDEN, "weight_0": CLASSES},
    inputs={"x": MODERATE, "weight": UNIT, "teacher": MODERATE},
)


def linear_jensen_shannon(x, weight, teacher_x, teacher_weight):
    both = torch.stack([x @ weight.T, teacher_x @ teacher_weight.T]).log_softmax(-1)
    mixture = both.exp().mean(0).log()
    return sum(F.kl_div(mixture, each, reduction="batchmean", log_target=True) for each in both) / 2


hunt(
    "liger_linear_jsd",
    liger.liger_fused_linear_jsd,
    linear_jensen_shannon,
    (*LINEAR.values(), normal(5, 7, grad=False), normal(11, 7, grad=False)),
    {"x_0": ROWS, "x_1": HIDDEN, "weight_0": CLASSES},
    inputs={"x": MODERATE, "weight": UNIT, "teacher_x": MODERATE, "teacher_weight": UNIT},
)


def cross_entropy_and_variation(student, teacher, labels):
    variation = (student.softmax(-1) - teacher.softmax(-1)).abs().sum(-1) / 2
    return F.cross_entropy(student, labels, reduction="none"), variation * (labels != IGNORED)


hunt(
    "liger_cross_entropy_and_tvd",
    LigerFusedCETVDFunction.apply,
    cross_entropy_and_variation,
    (normal(5, 11), normal(5, 11, grad=False), LABELS),
    {"student_0": ROWS, "student_1": CLASSES},
)
