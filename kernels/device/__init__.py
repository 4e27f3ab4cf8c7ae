"""The device code that several kernel families use."""
