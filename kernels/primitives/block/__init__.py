"""What the threads of a block or a cluster do together."""
