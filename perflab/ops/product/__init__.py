"""Products of two activations, and attention, inside a whole model."""
