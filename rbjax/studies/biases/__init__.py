"""The biases of a design, and the sample size that bounds them."""
