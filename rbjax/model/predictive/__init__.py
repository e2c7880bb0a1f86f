"""Future values and prior predictive draws of a model."""
