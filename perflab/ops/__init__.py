"""The operations. Each has a problem, a float64 reference, and one file per kernel."""

from perflab.ops.conv import CONV2D
from perflab.ops.upsample import UPSAMPLE, UPSAMPLE_BACKWARD

OPERATIONS = {operation.name: operation for operation in (CONV2D, UPSAMPLE, UPSAMPLE_BACKWARD)}
