"""Every function that a fused loop may apply, under NumPy's name for it where the types do not matter."""

from perflab.backends.cpu.maths import exact, exponential, primitives, reductions, trigonometric

FUNCTIONS = primitives.CASTS | {
    name: getattr(module, name)
    for module in (primitives, exact, exponential, trigonometric, reductions)
    for name in module.__all__
}
