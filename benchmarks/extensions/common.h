#pragma once
#include <torch/extension.h>

#define CHECK_INPUT(x) TORCH_CHECK(x.device().type() == torch::kCUDA && x.is_contiguous(), #x " is not dense on CUDA")

torch::Tensor twice(torch::Tensor x);
torch::Tensor grid_sum(torch::Tensor x);
torch::Tensor prefix_sums(torch::Tensor x);
torch::Tensor add_all(std::vector<torch::Tensor> terms);
torch::Tensor wrapped(torch::Tensor x);
torch::Tensor counted(int64_t launches);
torch::Tensor through_a_dead_temporary(torch::Tensor x);
torch::Tensor from_a_thread(torch::Tensor x);
