"""The commands that span the whole pipeline: distill, report and demo."""
