"""Arrays and problems that several files of GPU tests share. They are small, because the emulator is slow."""

from perflab.ops.conv.problem import ConvOptions, ConvProblem
from perflab.ops.conv.reference import reference
from tests.helpers import ones, randn


def conv(x, weight, layout, dtype="float32", groups=1, padding=0):
    return ConvProblem.of(ConvOptions.checked(weight, 1, padding, 1, groups), x, dtype, layout, False)


X, W, B = randn(2, 6, 9, 7), randn(4, 6, 3, 3), randn(4)
EXPECTED = reference(conv(X.shape, W.shape, "channels_first", padding=1), X, W, B)
VOLUME = randn(2, 3, 4, 5, 6)
SMALL = ones(1, 4, 6, 6), ones(4, 4, 3, 3)
