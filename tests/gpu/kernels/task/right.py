import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["columns"])
def softmax(x, out, columns, PADDING: tl.constexpr):
    start, lanes = tl.program_id(0) * columns, tl.arange(0, 8192)
    weights = tl.softmax(tl.load(x + start + lanes, lanes < columns, PADDING))
    tl.store(out + start + lanes, weights, lanes < columns)


class ModelNew(torch.nn.Module):
    padding = -torch.inf

    def __init__(self, columns):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(columns))

    def forward(self, x):
        out = x.new_empty(x.shape)
        softmax[(len(x),)](x.contiguous(), out, x.shape[1], self.padding)
        return out * self.gain
