"""CuTe DSL kernels, a folder for each family, and the tools that compile them at build time."""
