"""The step, the loop around it, and scoring."""
