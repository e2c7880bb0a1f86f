"""Adaptive interpolation of the marginal densities, and the estimate of its error."""
