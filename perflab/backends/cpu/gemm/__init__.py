"""C = bias + A B, in the layers of BLIS. A is m x k, B is k x n, and vectors run along n.

    the caller       cuts C into blocks of at most MC x NC, and runs one task for each
    macrokernel.py   cuts a block into panels NR wide, and the sum into chunks of KC
    microkernel.py   keeps MR x NR accumulators in registers through one chunk
    pack.py          lays B out in panels

Unlike in BLIS, one operand is never packed. It is read through a table of offsets, one for each step of the sum, so
its rows or columns may overlap in memory. A microkernel can add a residual and clamp. Any other
epilogue is the caller's, on each finished block.
"""
