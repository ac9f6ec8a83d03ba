"""Hides an optional part of jsonschema that no notebook needs. It builds a parser for seconds in every kernel."""

raise ImportError("left out of the tests")
