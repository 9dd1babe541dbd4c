"""Each command beside its options."""
