"""nnU-Net trainers, and the parts that they wire together. `variants` holds the named ones."""
