"""The module in which pickles from the last of version 0.1 look for fused functions."""

import sys

from perflab.fusion import fuse

sys.modules[f"{__name__}.fuse"] = fuse
