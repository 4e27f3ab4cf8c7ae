"""The operation behind `nearest`.

search.py finds the winners among one device's vectors, for a part of the queries (parts.py) and a
chunk of the vectors at a time. Its steps are in plain.py and kernels.py, which share scores.py.
gradient.py differentiates the scores, and sharded.py joins the winners of several devices.
"""
