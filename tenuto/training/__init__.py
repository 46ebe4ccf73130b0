"""Carrying out a training run. Start with trainer.py."""
