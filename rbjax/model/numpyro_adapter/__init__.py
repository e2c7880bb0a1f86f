"""Conversion of a NumPyro function to a `Model`."""
