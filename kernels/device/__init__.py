"""Device helpers shared by the kernels. Each emits code while the DSL traces a kernel."""
