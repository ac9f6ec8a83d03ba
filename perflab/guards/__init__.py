"""Shows that a Python function can be left uncalled: that it has no effects, and that all it reads is unchanged.

observer.py   runs it once, line by line
bytecode.py   the names on each line
reach.py      follows those names to every object that the function can get at
known.py      the compiled code that it may use
"""
