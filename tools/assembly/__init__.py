"""A run's parts, each put together from its settings."""
