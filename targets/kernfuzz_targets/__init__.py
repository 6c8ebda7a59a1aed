"""Ready-made ops and targets. The engine imports every top-level module here, so none of them imports
torch or jax at import time: kernels that need to live in `kernels/`, which their adapters import on call."""
