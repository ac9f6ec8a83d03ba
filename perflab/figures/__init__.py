"""Plotly figures and HTML tables of measurements and plans, in one style. Nothing here measures."""
