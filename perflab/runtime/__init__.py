"""The one call path: from arrays to a problem, a plan, an executable and a result."""
