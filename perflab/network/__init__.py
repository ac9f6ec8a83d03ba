"""A whole forward pass, from a graph of nodes to one chain of jobs. Nothing here knows of torch.

values.py    tensors, views of them, and elementwise formulas
nodes.py     what the graph is made of, and the problem that each node poses
folding.py   merges nodes: scales and shifts into weights, formulas into each other and into epilogues
choice.py    chooses layouts and kernels together
bands.py     runs neighbouring layers band by band
buffers.py   gives each tensor its place in one arena
linking.py   builds each node's job
runner.py    runs them
plan.py      what `explain` shows
"""
