"""Cross-entropy with an ignored index, which saves memory by writing its gradient over the logits."""

import numpy as np
import torch

import kernfuzz as kf

ROWS, CLASSES = kf.Dim("rows", 1, 64), kf.Dim("classes", 1, 2048)
IGNORED = -100


@kf.op(logits=kf.Tensor(ROWS, CLASSES), labels=kf.Indices(ROWS, below=CLASSES, sentinel=IGNORED))
def cross_entropy(logits, labels):
    counted, chosen = labels != IGNORED, labels[:, None] == np.arange(logits.shape[1])
    shifted = logits - logits.max(-1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    picked = np.take_along_axis(log_p, np.maximum(labels, 0)[:, None], -1)[:, 0]
    # Naming a mutated input has its new contents judged too.
    return {
        "loss": np.where(counted, -picked, 0.0),
        "logits": np.where(counted[:, None], np.exp(log_p) - chosen, 0.0),
    }


def loss_and_gradient(logits, labels, *, clear_ignored=True):
    counted, columns = labels != IGNORED, labels.clamp(min=0)[:, None]
    log_p = logits.float().log_softmax(-1)
    gradient = log_p.exp().scatter_add(1, columns, -counted.float()[:, None])
    logits.copy_(torch.where(counted[:, None], gradient, 0.0) if clear_ignored else gradient)
    return {"loss": torch.where(counted, -log_p.gather(1, columns)[:, 0], 0.0)}


OPTIONS = {
    "backend": "torch",
    "dtypes": ["float32", "bfloat16"],
    "mutates": ["logits"],
    "grads": ["logits"],
    "outputs": {"loss": kf.Output(dtype="float32"), "logits": kf.Output(grad=False)},
}


@kf.target(cross_entropy, **OPTIONS)
def fused_cross_entropy(logits, labels):
    return loss_and_gradient(logits, labels)


@kf.target(cross_entropy, **OPTIONS)
def faulty_cross_entropy(logits, labels):
    """Ignored rows add no loss, but still get a gradient."""
    return loss_and_gradient(logits, labels, clear_ignored=False)


@fused_cross_entropy.backward
@faulty_cross_entropy.backward
def scale_the_stored_gradient(grad_out, logits):
    return {"logits": (logits.float() * grad_out["loss"][:, None]).to(logits.dtype)}
