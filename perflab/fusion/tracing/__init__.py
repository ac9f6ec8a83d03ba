"""Runs a function once, on lazy arrays, and computes what it asks of them in groups.

trace.py        one call, from its arguments to its result and its replay
proxy.py        what the function holds in place of an array, or of any other object from outside
run.py          decides each thing that is asked of a proxy: record it, read it, or leave it to its library
boundary.py     turns objects into proxies on the way in, and back on the way out
scope.py        the globals and closures of the functions that run on proxies
reads.py        the attributes and items that can be read without running anyone's code
functions.py    NumPy's functions as steps and views, with indexing.py and reductions.py
torch_rules.py  the same for tensors
memory.py       lazy arrays and pending writes, and when they are computed
recorder.py     steps, and NumPy's rules for their types
"""
