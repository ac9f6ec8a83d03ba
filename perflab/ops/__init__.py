"""The operations. Each folder has op.py, a problem, a float64 reference, samples, peers, and a file for each kernel.

One whose layers can be in a workload also has a readers.py, which `reading.py` describes.
"""
