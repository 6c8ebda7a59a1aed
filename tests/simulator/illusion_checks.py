"""The simulated CUDA device. test_simulate_command.py runs these under `kernfuzz simulate`."""

import copy
import gc
import threading

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import kernfuzz as kf
from kernfuzz.backends.simulated import illusion
from kernfuzz.declare.options import Skip

GPU, HOST = torch.device("cuda:0"), torch.device("cpu")


def on_gpu(*shape, **options):
    return torch.randn(*shape, device="cuda", **options)


ON_GPU = {
    "factory": lambda: torch.empty(3, device="cuda"),
    "numbered": lambda: torch.arange(3, device=0),
    "empty": lambda: torch.zeros(0, device=GPU),
    "list": lambda: torch.tensor([1.0], device="cuda"),
    "array": lambda: torch.as_tensor(np.ones(2), device="cuda"),
    "tensor": lambda: torch.as_tensor(torch.ones(2), device="cuda"),
    "cuda": lambda: torch.from_numpy(np.ones(2)).cuda(),
    "to": lambda: torch.ones(2).to("cuda", torch.half),
    "to by name": lambda: torch.ones(2).to(device="cuda", non_blocking=True),
    "to another": lambda: torch.ones(2).to(on_gpu(1)),
    "type_as": lambda: torch.ones(2).type_as(on_gpu(1)),
    "old type": lambda: torch.ones(2).type(on_gpu(1).type()),
    "cast": lambda: on_gpu(2).to(torch.int32),
    "view": lambda: on_gpu(2, 2).t()[0],
    "like": lambda: torch.empty_like(on_gpu(2)),
    "new": lambda: on_gpu(2).new_zeros(3),
    "with a host scalar": lambda: torch.tensor(2.0) * on_gpu(2),
    "of a list": lambda: torch.cat([on_gpu(1), on_gpu(1)]),
    "in a tuple": lambda: on_gpu(4).sort().indices,
    "sparse": lambda: on_gpu(2).to_sparse().to_dense(),
    "deep copy": lambda: copy.deepcopy(on_gpu(2)),
    "module": lambda: torch.nn.Linear(2, 2).cuda().weight,
    "module to": lambda: torch.nn.BatchNorm1d(2).to("cuda", torch.half).running_mean,
    "module made there": lambda: torch.nn.Linear(2, 2, device="cuda").bias,
}
ON_HOST = {
    "of a size on the GPU": lambda: torch.arange(torch.tensor(3, device="cuda")),
    "of scalars on the GPU": lambda: torch.tensor(list(on_gpu(2))),
    "lengths": lambda: torch.nn.utils.rnn.pack_sequence([on_gpu(2)]).batch_sizes,
    "factory": lambda: torch.empty(3),
    "result": lambda: torch.ones(2).exp(),
    "array": lambda: torch.from_numpy(np.ones(2)) + 1,
    "old constructor": lambda: torch.Tensor([1.0]),
    "cpu": lambda: on_gpu(2).cpu(),
    "to": lambda: on_gpu(2).to("cpu", torch.half),
    "like": lambda: torch.empty_like(on_gpu(2), device="cpu"),
    "copied into": lambda: torch.empty(2).copy_(on_gpu(2)),
    "pinned": lambda: torch.empty(2, pin_memory=True),
    "module": lambda: torch.nn.Linear(2, 2).cuda().cpu().weight,
}


@pytest.mark.parametrize("make", ON_GPU.values(), ids=ON_GPU)
def test_what_is_put_on_the_gpu_is_there(make):
    x = make()
    assert (x.device, x.is_cuda, x.is_cpu, x.get_device()) == (GPU, True, False, 0)
    with pytest.raises(TypeError, match="cuda:0"):
        x.detach().numpy()


@pytest.mark.parametrize("make", ON_HOST.values(), ids=ON_HOST)
def test_the_rest_is_on_the_host(make):
    x = make()
    assert (x.device, x.is_cuda, x.is_cpu, x.get_device()) == (HOST, False, True, -1)
    assert x.detach().numpy().shape == x.shape


def test_a_move_copies_and_staying_does_not():
    host = torch.zeros(2)
    there = host.cuda()
    there += 1
    there.cpu().add_(1)
    assert (host.tolist(), there.tolist()) == ([0, 0], [1, 1])
    assert there.cuda() is there and there.to(GPU) is there and host.cpu() is host
    assert "cuda:0" in repr(there) and "cuda" not in repr(host)


def test_other_devices():
    assert on_gpu(2).to("meta").device.type == torch.empty(1, device="meta").exp().device.type == "meta"
    with pytest.raises(Skip, match="one simulated GPU"):
        torch.ones(1, device="cuda:1")


def test_the_default_device():
    with torch.device("cuda"):
        assert torch.ones(1).is_cuda and not torch.ones(1, device="cpu").is_cuda
    torch.set_default_device("cuda")
    try:
        assert torch.nn.Linear(1, 1).weight.is_cuda
    finally:
        torch.set_default_device(None)
    assert not torch.ones(1).is_cuda


def test_another_thread():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(on_gpu(1).device))
    thread.start()
    thread.join()
    assert seen == [GPU]


def test_queries():
    assert torch.cuda.is_available() and torch.accelerator.is_available()
    assert torch.cuda.device_count() == 1 and torch.accelerator.current_accelerator().type == "cuda"
    with torch.cuda.device(on_gpu(1).device):
        properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    assert (properties.major, properties.minor) == torch.cuda.get_device_capability("cuda")
    assert "simulated" in torch.cuda.get_device_name(0)
    with pytest.raises(ValueError, match="cpu"):
        torch.cuda.get_device_properties("cpu")


def test_streams_and_events():
    side, start = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True)
    start.record()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() is side
        on_gpu(1).record_stream(side)
    assert torch.cuda.current_stream() is torch.cuda.default_stream()
    assert start.elapsed_time(side.record_event()) > 0


def test_seeds_and_generators():
    def drawn(seed):
        torch.cuda.manual_seed(seed)
        own = torch.Generator(device="cuda").manual_seed(seed)
        return on_gpu(2).tolist(), on_gpu(2, generator=own).tolist()

    assert drawn(1) == drawn(1) and all(a != b for a, b in zip(drawn(1), drawn(2), strict=True))
    assert (torch.Generator("cuda").device, torch.Generator().device) == (GPU, HOST)
    assert isinstance(torch.default_generator, torch.Generator)


def test_a_generators_state_is_a_seed_and_an_offset_that_can_be_gone_back_to():
    torch.manual_seed(7)
    generator, start = torch.cuda.default_generators[0], torch.cuda.get_rng_state()
    assert start.view(torch.int64).tolist() == [7, 0]
    first = on_gpu(2).tolist()
    assert generator.get_offset() > 0 and on_gpu(2).tolist() != first
    torch.cuda.set_rng_state(start)
    assert on_gpu(2).tolist() == first
    generator.set_state(torch.tensor([7, 400]).view(torch.uint8))
    assert (generator.initial_seed(), generator.get_offset()) == (7, 400)


def test_memory_is_counted():
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before, host = torch.cuda.memory_allocated(), torch.empty(500)
    there = host.cuda()[1:]
    assert torch.cuda.memory_allocated() - before == 2000
    del there
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (before, before + 2000)


class Doubling(torch.autograd.Function):
    seen: list = []  # noqa: RUF012

    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(context, x):
        context.save_for_backward(x)
        Doubling.seen = [x.dtype]
        return 2 * x

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(context, gradient):
        Doubling.seen += [gradient.device, context.saved_tensors[0].device]
        return gradient + torch.ones(1, device=gradient.device) * gradient


@pytest.mark.parametrize("device", [GPU, HOST], ids=str)
@pytest.mark.parametrize("recomputed", [False, True])
def test_a_function_sees_its_device_in_backward(device, recomputed):
    x = torch.ones(2, device=device, requires_grad=True)
    y = checkpoint(Doubling.apply, x, use_reentrant=False) if recomputed else Doubling.apply(x)
    y.exp().log().sum().backward()
    assert Doubling.seen[-2:] == [device, device]
    assert (x.grad.device, x.grad.tolist()) == (device, [2, 2])
    assert torch.autograd.grad(x.sin().sum(), x)[0].device == device


def test_a_function_can_be_paired():
    paired = kf.pair(Doubling.apply, lambda x: 2 * x, example=on_gpu(3))
    assert paired.name == "Doubling"


def test_a_product_of_16_bits_can_have_a_wide_result():
    x = torch.tensor([[256.0, 1.0]], device=GPU, dtype=torch.bfloat16)
    total = torch.mm(x, x.T, out_dtype=torch.float32)
    torch.addmm(total, x, x.T, out_dtype=torch.float32, out=total)
    assert (total.device, total.item()) == (GPU, 2 * 65537)
    with pytest.raises(NotImplementedError):
        torch.mm(x.cpu(), x.cpu().T, out_dtype=torch.float32)


def test_a_gradient_goes_back_to_the_host():
    x = torch.ones(2, requires_grad=True)
    Doubling.apply(x.cuda()).sum().backward()
    assert (x.grad.device, x.grad.tolist()) == (HOST, [2, 2])


def test_autocast_is_for_its_own_device():
    there, host = on_gpu(2, 2), torch.ones(2, 2)
    with torch.autocast("cuda"):
        assert ((there @ there).dtype, (host @ host).dtype) == (torch.float16, torch.float32)
        assert there.half().softmax(0).dtype == Doubling.apply(there.half()).dtype == torch.float32
        padded = torch.nn.functional.pad(there.half(), (1, 1), "reflect")
        assert torch.mv(there, there[0]).dtype == padded.dtype == torch.float16
    with torch.autocast("cpu"):
        assert ((there @ there).dtype, (host @ host).dtype) == (torch.float32, torch.bfloat16)


def test_a_model_trains():
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)).cuda(), on_gpu(8, 4)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), lr=0.01), torch.amp.GradScaler(init_scale=4)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            losses.append(torch.compile(model)(x).pow(2).mean())
        scaler.scale(losses[-1]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert losses[-1].is_cuda and losses[-1] < losses[0]


def test_a_library_op_runs_the_kernel_of_its_device():
    @torch.library.custom_op("illusion::scale", mutates_args=(), device_types="cuda")
    def scale(x: torch.Tensor) -> torch.Tensor:
        assert x.is_cuda
        return x * torch.full((1,), 2.0, device="cuda")

    def remember(ctx, inputs, output):
        ctx.device = inputs[0].device

    scale.register_autograd(lambda ctx, g: g * (2 if ctx.device == GPU else 0), setup_context=remember)
    x = torch.ones(1, device="cuda", requires_grad=True)
    y = torch.ops.illusion.scale(x)
    assert (y.device, y.item(), torch.autograd.grad(y, x)[0].item()) == (GPU, 2, 2)
    with pytest.raises(NotImplementedError, match="CPU"):
        scale(torch.ones(1))
    scale.register_kernel("cpu", lambda x: 3 * x)
    assert (scale(x).item(), scale(torch.ones(1)).item()) == (2, 3)


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_an_override_of_torchs_own_op_runs_on_its_device_while_it_lasts():
    there, host = torch.ones(1, device="cuda"), torch.ones(1)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("neg", lambda x: x * (5 if x.is_cuda else 0), "CUDA")
        assert ((-there).item(), (-there).device, (-host).item()) == (5, GPU, -1)
    assert (-there).item() == -1


def test_what_the_cpu_lacks_is_a_skip_and_a_mistake_is_not():
    with pytest.raises(Skip, match=r"torch's fft_rfft on the CPU.*Half"):
        torch.fft.rfft(on_gpu(4, dtype=torch.half))
    with pytest.raises(Skip, match="avg_pool3d on the CPU"):
        torch.nn.functional.avg_pool3d(on_gpu(1, 2, 2, 2, dtype=torch.half), 2)
    with pytest.raises(RuntimeError, match="not implemented for"):
        torch.nn.functional.avg_pool3d(torch.ones(1, 2, 2, 2, dtype=torch.half), 2)
    with pytest.raises(RuntimeError, match="invalid for input"):
        on_gpu(4).view(3)


def test_attention_runs_though_only_a_kernel_for_gpus_is_allowed():
    attend, q = torch.nn.functional.scaled_dot_product_attention, on_gpu(1, 1, 3, 8)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        got = attend(q, q, q)
        with pytest.raises(RuntimeError, match="No viable backend"):
            attend(*[q.cpu()] * 3)
    assert got.is_cuda and torch.allclose(got, attend(q, q, q), atol=1e-5)


def test_a_recurrent_module_goes_to_the_gpu_in_a_torch_with_cudnn(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: True)
    monkeypatch.setattr(torch, "_use_cudnn_rnn_flatten_weight", lambda: True)
    monkeypatch.setattr("torch.backends.cudnn.rnn.get_cudnn_mode", lambda mode: 2)
    assert torch.nn.LSTM(3, 4).cuda()(on_gpu(5, 3))[0].is_cuda


def test_what_needs_a_real_device_is_a_skip():
    with pytest.raises(Skip, match="CUDA graphs"):
        torch.cuda.CUDAGraph()
    with pytest.raises(Skip, match="real CUDA device"):
        torch.UntypedStorage(4, device="cuda")


@pytest.mark.parametrize("device", [GPU, HOST])
def test_a_checkpoint_recomputes_what_it_saved(device):
    x = torch.ones(3, device=device, requires_grad=True)
    checkpoint(lambda x: x.sin().exp(), x, use_reentrant=False).sum().backward()
    assert x.grad.device == device and torch.allclose(x.grad, x.cos() * x.sin().exp())


def test_opcheck_traces_an_op_whose_kernel_sees_the_device():
    @torch.library.custom_op("checks::twice", mutates_args=(), device_types="cuda")
    def twice(x: torch.Tensor) -> torch.Tensor:
        assert x.is_cuda
        return 2 * x

    twice.register_fake(lambda x: torch.empty(x.shape, device=x.device))
    twice.register_autograd(lambda context, gradient: twice(gradient))
    assert set(torch.library.opcheck(twice, (on_gpu(4, requires_grad=True),)).values()) == {"SUCCESS"}


def complain(text):
    raise RuntimeError(text)


@pytest.mark.parametrize(
    ("action", "excused"),
    [
        (lambda: complain("the result differs from the CUDA version"), False),
        (lambda: complain("the result does not match cuBLAS"), False),
        (lambda: torch.cuda.synchronise(), False),
        (lambda: {}["cuda"], False),
        (lambda: torch.zeros(1, device="CUDA"), False),
        (lambda: complain("CUDA version mismatch"), True),
        (lambda: torch._C._scatter_that_a_gpu_has, True),
    ],
)
def test_naming_cuda_excuses_no_wrong_result_and_no_slip(action, excused):
    with pytest.raises((RuntimeError, AttributeError, KeyError)) as raised:
        action()
    assert bool(illusion.excuse(raised.value)) == excused


def test_a_tensor_with_no_mark_keeps_its_claim():
    assert torch.zeros(2, out=torch.FloatTensor(2)).is_cuda
    assert torch.func.functionalize(lambda x: x * x.is_cuda)(on_gpu(2)).all()
