"""Metrics and the report. Needs neither torch nor nnU-Net."""
