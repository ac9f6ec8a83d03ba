"""Shared by the generators of calibration problems."""

from __future__ import annotations

import math

import numpy as np


def log_uniform(rng: np.random.Generator, least: int, most: int) -> int:
    """Each doubling of the size is as likely as any other."""
    return round(math.exp(rng.uniform(math.log(least), math.log(most))))
