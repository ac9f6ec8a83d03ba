"""All that a diagnosis relies on in the private parts of Numba. What leaves here is plain data or a function."""
