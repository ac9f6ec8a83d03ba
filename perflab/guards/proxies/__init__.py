"""Runs a function with a proxy in place of each object from outside, so that nothing it reads or does goes unseen.

A trace function shows a line before it runs, but cannot change what the line is given. So this is for a caller whose
stand-ins, such as lazy arrays, must become real before any other code meets them.

follower.py   follows calls and attributes as far as they can be seen into
boundary.py   turns objects into proxies on the way in, and back on the way out
proxy.py      the proxy itself
scope.py      the globals and closures of the functions that are followed
twins.py      the real lists, dicts and sets that other code is given in place of the function's own
reads.py      the attributes and items that can be read without running anyone's code, and their guard
nested.py     the items of nested tuples, lists and dicts
"""
