"""Entry points and policy: which estimators solve a problem, for each kind of ψ."""
