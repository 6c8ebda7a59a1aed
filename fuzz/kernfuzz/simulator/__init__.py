"""The simulated GPU, in numpy. Only `ttir/` knows of Triton, and nothing here imports a framework."""
