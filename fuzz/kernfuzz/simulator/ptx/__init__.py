"""The executor for PTX. Each CUDA thread is one of the scheduler's programs."""
