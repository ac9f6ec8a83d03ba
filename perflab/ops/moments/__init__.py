"""The statistics that instance norm and group norm take, inside a whole model."""
