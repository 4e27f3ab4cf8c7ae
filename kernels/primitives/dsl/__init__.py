"""What one thread does: variables, branches, views of memory, and PTX."""
