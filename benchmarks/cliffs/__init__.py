"""The cliff hunt: calls of every kind, each timed beside what it should cost no more than."""
