"""Benchmarks and the tuner. They need an NVIDIA GPU."""
