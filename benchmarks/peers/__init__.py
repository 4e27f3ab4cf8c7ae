"""Other top-k libraries, behind one interface.

A peer takes torch tensors and returns a call that runs it and waits, or None if it does not
accept the shape. They are compiled from their PyPI packages into build/peers,
which needs no GPU, and is skipped when the files are there.
"""

from pathlib import Path

DIRECTORY = Path(__file__).parents[2] / "build" / "peers"
