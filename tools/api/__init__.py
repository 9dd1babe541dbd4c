"""What Python callers and the commands share: one module a verb."""
