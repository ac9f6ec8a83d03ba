"""The operations. Each has a problem, a float64 reference, and one file per kernel."""

from perflab.ops.conv import CONV2D

OPERATIONS = {operation.name: operation for operation in (CONV2D,)}
