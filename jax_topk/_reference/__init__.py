"""The contract without the kernels: plain/ has it in JAX, and oracle/ in NumPy."""
