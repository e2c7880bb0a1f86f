"""Densities, supports, the flat unconstrained vector and the quantity of interest."""
