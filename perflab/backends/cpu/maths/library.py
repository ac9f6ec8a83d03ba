"""Every function that a fused loop may apply, under NumPy's name for it where the types do not matter."""

from perflab.backends.cpu.maths import activations, exact, exponential, primitives, reductions, trigonometric

FUNCTIONS = primitives.CASTS | {
    name: getattr(module, name)
    for module in (primitives, exact, exponential, trigonometric, activations, reductions)
    for name in module.__all__
}
