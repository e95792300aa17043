"""The `nnunet-dpu` command: parsing and printing only."""
