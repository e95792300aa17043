"""The student networks."""
