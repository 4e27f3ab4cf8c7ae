"""What the families are built from, by CUDA's scopes: dsl, warp, block, and select on top."""
