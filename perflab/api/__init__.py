"""The public calls: from arrays to a problem, a plan and a result."""
