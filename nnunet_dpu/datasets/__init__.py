"""Datasets in nnU-Net's raw layout: two challenge importers, and a generated phantom."""
