"""Losses and Bayes rules."""
