"""Plans for `nearest`: which filter, how much to search at once, and each kernel's launch."""
