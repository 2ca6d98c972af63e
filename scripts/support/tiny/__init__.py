"""Tiny checkpoints of every family, and what transformers and mlx-lm make of them."""
