"""Compiles, checks and caches the kernels and the bridge."""
