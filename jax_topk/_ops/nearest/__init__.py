"""The operation behind `nearest`.

search.py finds the winners among one device's vectors. It takes a part of the queries at a time
(parts.py), and ranks a chunk of the vectors at a time (chunk.py). sharded.py adds the derivative,
and joins the winners of several devices.
"""
