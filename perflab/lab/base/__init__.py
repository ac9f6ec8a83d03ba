"""What the notebooks share: their base class, the parser of their parameters, their widgets, and replay."""
