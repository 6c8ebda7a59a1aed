// In place of the headers of cuBLAS and its kin, where they are not installed. Many sources include one and
// use nothing of it, or only what it includes in turn.
#pragma once

#include <cuComplex.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>
#include <library_types.h>

typedef struct cublasContext* cublasHandle_t;
