"""The general estimator: Hamiltonian Monte Carlo under umbrella windows on ψ."""
