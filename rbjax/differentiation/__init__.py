"""Derivatives of traced beliefs, by reweighting fixed quadrature nodes."""
