"""The resampling kernels for the GPU."""

from perflab.ops.upsample.cuda import sweep, voxel

FORWARD_KERNELS = (sweep.FORWARD, voxel.FORWARD)
BACKWARD_KERNELS = (sweep.BACKWARD, voxel.BACKWARD)
