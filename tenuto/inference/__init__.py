"""Inference with a trained vocoder or voice."""
