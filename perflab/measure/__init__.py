"""Checking, timing, calibrating, recording and comparing, for any operation on either device."""
