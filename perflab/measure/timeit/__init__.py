"""`perflab.timeit`: checks any functions against one another, times them in turns, and tabulates the result."""
