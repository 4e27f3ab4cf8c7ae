"""CuTe DSL kernels and the tools that compile them. Used at build time only."""
