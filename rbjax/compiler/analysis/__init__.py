"""Static analyses of a program."""
