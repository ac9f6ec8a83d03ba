"""Runs a function once, on lazy arrays, and computes what it asks of them in groups.

trace.py        one call, from its arguments to its result and its replay
run.py          records each thing that is asked of an array, or leaves it to its library
arrays.py       makes arrays lazy on the way in, and real on the way out
functions.py    NumPy's functions as steps and views, with indexing.py and reductions.py
torch_rules.py  the same for tensors
memory.py       lazy arrays and pending writes, and when they are computed
recorder.py     steps, and NumPy's rules for their types
"""
