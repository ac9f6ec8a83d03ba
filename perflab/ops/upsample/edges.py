"""What lies beyond the ends of an axis, in each of SciPy's modes."""

import numpy as np

# Each mode, and how it continues the samples. "wrap" moves only coordinates, and "constant" reads nothing outside.
EXTENSIONS = {
    "constant": "mirror",
    "grid-constant": "nearest",
    "nearest": "nearest",
    "reflect": "reflect",
    "grid-mirror": "reflect",
    "mirror": "mirror",
    "wrap": "mirror",
    "grid-wrap": "grid-wrap",
}


def moved_inside(coordinates: np.ndarray, length: int, mode: str) -> np.ndarray:
    """Where SciPy samples for these coordinates. It mirrors one before it rounds it, which decides a tie."""
    is_before, is_after = coordinates < 0, coordinates > length - 1
    if mode in ("nearest", "grid-constant", "grid-wrap"):
        return coordinates
    if mode == "constant" or length == 1:
        return np.clip(coordinates, 0, length - 1)
    if mode == "wrap":
        distance = abs(coordinates) % (length - 1)
        before, after = length - 1 - distance, distance
    elif mode == "mirror":
        period = 2 * length - 2
        distance = abs(coordinates) % period
        before = np.where(distance >= length - 1, period - distance, distance)
        after = np.where(distance >= length, period - distance, distance)
    else:
        period = 2 * length
        distance = abs(coordinates) % period
        before = np.where(distance > length, period - distance, distance - 1)
        after = np.where(distance >= length, period - distance - 1, distance)
    return np.select([is_before, is_after], [before, after], coordinates)


def folded(positions: np.ndarray, length: int, extension: str) -> np.ndarray:
    """The places within the axis whose values the `extension` repeats at these."""
    if extension == "grid-wrap":
        return positions % length
    if extension != "nearest" and length > 1:
        turn = 2 * length - (2 if extension == "mirror" else 1)
        positions = positions % (2 * length - 2 if extension == "mirror" else 2 * length)
        positions = np.where(positions > length - 1, np.minimum(positions, turn - positions), positions)
    return np.clip(positions, 0, length - 1)
