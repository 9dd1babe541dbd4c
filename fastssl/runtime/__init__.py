"""The machine and the process: hardware, files, messages and signals."""
