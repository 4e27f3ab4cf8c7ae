"""Radix select, the probe that bounds it, and its driver for several launches."""
