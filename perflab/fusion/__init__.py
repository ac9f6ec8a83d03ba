"""Fusion: a NumPy function runs on lazy arrays, and each group of its steps becomes one loop.

fuse.py, profile.py, repeats.py     the decorator; when it compiles; the calls that skip their Python
arguments.py, refusals.py           a call's arrays and its `out=`; why work is left to NumPy
tracing/                            from the function to its groups
executor.py, part.py, binding.py    a group, run by NumPy or by its loop
replay.py, shortcut.py              a call's loops, run again
loop.py, passes.py, variant.py      from a group's graph to machine code; gpu_loop.py is for CUDA
work.py, positions.py               what a loop costs; argmax as plain reductions
"""
