"""The modules in which pickles from version 0.1 look for `Conv2d` and for fused functions."""

import sys

from perflab.fusion import fuse
from perflab.ops.conv import op

sys.modules.update({f"{__name__}.conv": op, f"{__name__}.fuse": fuse})
