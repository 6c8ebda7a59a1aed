// One unit, so that torch's headers are read once. Each file may use the private names of the last.
#include "bridge.cpp"
#include "cuda_runtime.cpp"
#include "tensors.cpp"
