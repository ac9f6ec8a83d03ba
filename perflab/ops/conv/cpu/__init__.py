"""The conv kernels for the CPU."""

from perflab.ops.conv.cpu import depthwise, direct_channels, direct_pixels, gemm_1x1, gemm_im2col, gemm_taps, winograd

KERNELS = (
    direct_channels.KERNEL,
    direct_pixels.KERNEL,
    gemm_im2col.KERNEL,
    gemm_taps.KERNEL,
    *gemm_1x1.KERNELS,
    *winograd.KERNELS,
    *depthwise.KERNELS,
)
