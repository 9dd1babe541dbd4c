"""The commands. Each is also a Python function, which the command line only calls."""
