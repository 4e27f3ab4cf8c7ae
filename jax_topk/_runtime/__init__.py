"""From a plan to running kernels: the manifest, the stored program and the bridge."""
