"""Runs a function once, on lazy arrays, and computes what it asks of them in groups.

A lazy array must become a real one before any other code meets it. So a copy of the function runs, with a proxy in
place of each object from outside, and nothing that it reads or does goes unseen.

trace.py        one call, from its arguments to its result
run.py          answers, records or leaves to its library each thing that is asked of a proxy; call.py says why
follower.py     follows calls, attributes and items as far as they can be seen into
tape.py         what has been read, under guard, and the loops that have run

boundary.py     turns objects into proxies (proxy.py) on the way in, and back on the way out; arrays.py does arrays
scope.py        the copies of functions, and their globals
twins.py        the real counterparts of the function's own lists, dicts, sets and cells
nested.py       the items of nested tuples, lists and dicts

functions.py    NumPy's functions as steps and views, with indexing.py and reductions.py
torch_rules.py  the same for tensors
memory.py       lazy arrays and pending writes, and when they are computed
recorder.py     steps, and NumPy's rules for their types
"""
