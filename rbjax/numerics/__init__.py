"""Numerical algorithms and array utilities, with no knowledge of models."""
