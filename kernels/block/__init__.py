"""What the threads of a block or a cluster do together. The families compose these."""
