"""Evaluation of a log density on level sets, its modes and its Laplace approximations."""
