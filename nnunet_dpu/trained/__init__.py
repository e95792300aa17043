"""Finding and opening trained nnU-Net models, for distillation and export alike."""
