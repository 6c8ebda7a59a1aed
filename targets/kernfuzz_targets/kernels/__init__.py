"""The kernels themselves. Each module imports its framework, so adapters import them only when called."""
