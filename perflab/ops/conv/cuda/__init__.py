"""The conv kernels for the GPU. Each .cu file has a .py beside it, which plans its launch."""

from perflab.ops.conv.cuda import cublas, depthwise, direct, implicit_gemm

KERNELS = (direct.KERNEL, *implicit_gemm.KERNELS, *cublas.KERNELS, *depthwise.KERNELS)
