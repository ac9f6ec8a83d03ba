"""From a function and its arguments to graphs, or to the reason that there are none."""
