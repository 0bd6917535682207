"""Registers host functions as torch.library ops."""
