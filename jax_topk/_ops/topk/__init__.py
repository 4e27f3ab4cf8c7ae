"""The operations behind `topk`, and the two ways that it puts them together.

`select` gives values and indices. Its derivative, `pick`, takes a dense array's entries at those
indices. The transpose of that, `scatter`, spreads a cotangent into a dense gradient. local.py joins
them along a whole axis, and sharded.py along one that is split.
"""
