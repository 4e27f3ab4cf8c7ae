"""Primitives, and their rules for derivatives, batching, sharding and lowering."""
