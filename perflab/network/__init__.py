"""A whole forward pass, from a graph of nodes to one chain of jobs. Nothing here knows of torch.

values.py    tensors, views of them, and elementwise formulas
placement.py where a view lies, under each layout of its tensor
nodes.py     what the graph is made of, and the problem that each node poses
views.py     moves formulas ahead of views, and removes copies
pointwise.py moves 1x1 convs ahead of resizes, and makes one of two
attention.py finds attention that is written out
folding.py   merges nodes: scales and shifts into weights, formulas into each other and into epilogues
pooling.py   finds means over pixels, and moves an average ahead of a 1x1 conv
layouts.py   the orders in which a tensor may lie
choice.py    chooses layouts and kernels together
pricing.py   what a conv's prologue and epilogue add to its price
bands.py     runs neighbouring layers band by band
gates.py     folds a gate's mean into those bands, and formulas into the convs that read them
buffers.py   gives each tensor its place in one arena
linking.py   builds each node's job
runner.py    runs them
plan.py      what `explain` shows
"""
