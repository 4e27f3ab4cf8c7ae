"""What the lanes of a warp do together."""
