"""Losses, as pure functions of tensors shaped (batch, channel, *size). All compute in fp32 or better."""
