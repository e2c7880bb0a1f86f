"""Estimators of the marginal density of ψ, and the options that select their rules."""
