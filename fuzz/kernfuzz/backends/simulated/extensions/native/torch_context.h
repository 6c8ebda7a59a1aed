// In place of ATen/cuda/CUDAContext.h and its kin, which also bring cuBLAS.
#pragma once

#include <cublas_v2.h>

#include "torch_cuda.h"

namespace at::cuda {
cublasHandle_t getCurrentCUDABlasHandle();  // nothing defines it, so a call is a skip
}
