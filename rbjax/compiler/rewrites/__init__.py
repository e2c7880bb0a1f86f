"""Optional rewrites that reduce the run time of a program."""
