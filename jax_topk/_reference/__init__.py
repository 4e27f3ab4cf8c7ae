"""The contract without the kernels: in plain JAX, and as a NumPy oracle."""
