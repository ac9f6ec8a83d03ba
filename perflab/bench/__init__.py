"""Measurement: checking answers, taking times, finding the limits, and storing the results."""
