"""The values that flags take."""

import argparse


def names(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def counts(text: str) -> list[int]:
    return [count(part) for part in names(text)]


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)
