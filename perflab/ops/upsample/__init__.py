"""Separable resampling: a table of taps for each axis. Trilinear upsample and its transpose are a case of it."""
