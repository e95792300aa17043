"""Finding, checking and running the teacher, and summing the terms of the loss."""
