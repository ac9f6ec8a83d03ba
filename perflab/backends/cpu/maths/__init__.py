"""NumPy's elementwise functions as vector code. LLVM's own vector `exp` would call the C library lane by lane."""
