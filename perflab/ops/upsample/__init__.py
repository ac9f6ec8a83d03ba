"""Trilinear resampling of volumes, and its transpose."""
