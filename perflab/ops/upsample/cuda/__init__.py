"""The resampling kernels for the GPU."""

from perflab.ops.upsample.cuda import blend, sweep, voxel

FORWARD_KERNELS = (sweep.FORWARD, voxel.FORWARD)
BACKWARD_KERNELS = (sweep.BACKWARD, voxel.BACKWARD)
GENERAL_KERNELS = (sweep.FORWARD, blend.BLEND)
GENERAL_BACKWARD_KERNELS = (sweep.BACKWARD,)
ARGMAX_KERNELS = (blend.ARGMAX,)
