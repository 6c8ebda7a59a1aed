#include <ATen/Parallel.h>

#include "common.h"

struct Twice : torch::autograd::Function<Twice> {
  static torch::Tensor forward(torch::autograd::AutogradContext*, torch::Tensor x) { return twice(x); }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext*,
                                                 torch::autograd::variable_list gradients) {
    return {twice(gradients[0].contiguous())};
  }
};

torch::Tensor differentiable(torch::Tensor x) { return Twice::apply(x); }

struct Doubler {
  torch::Tensor run(torch::Tensor x) { return twice(x); }
};

std::vector<torch::Tensor> made(torch::Tensor x) {
  c10::DeviceGuard guard(x.device());
  at::checkAllSameGPU("made", {at::TensorArg(x, "x", 0)});
  return {torch::tensor({1, 2}, x.options()), torch::arange(3, x.device()), torch::ones({2}).cuda(),
          x.new_zeros({1}), at::empty({1}, x.type()), torch::full({1}, 2.0).to(x.device(), torch::kHalf),
          torch::randn({1}, "cuda"), x.index({torch::indexing::Slice(0, 1)}), 2 - x,
          torch::zeros({1}), x.to(torch::kCPU), torch::ones({1}).pin_memory()};
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("twice", &twice, py::call_guard<py::gil_scoped_release>());
  m.def("grid_sum", &grid_sum);
  m.def("prefix_sums", &prefix_sums);
  m.def("add_all", &add_all);
  m.def("wrapped", &wrapped);
  m.def("counted", &counted);
  m.def("through_a_dead_temporary", &through_a_dead_temporary);
  m.def("from_a_thread", &from_a_thread);
  m.def("differentiable", &differentiable);
  m.def("made", &made);
  py::class_<Doubler>(m, "Doubler").def(py::init<>()).def("run", &Doubler::run);
}

TORCH_LIBRARY(idioms, m) {
  m.def("twice(Tensor x) -> Tensor");
  m.impl("twice", torch::kCUDA, &twice);
  m.impl("twice", torch::kCPU, [](torch::Tensor x) { return 3 * x; });
  m.def("differentiable(Tensor x) -> Tensor");
}

TORCH_LIBRARY_IMPL(idioms, AutogradCUDA, m) { m.impl("differentiable", &differentiable); }
