"""The kernels. Each is correct as written, and its `fault` switch plants one mistake."""
