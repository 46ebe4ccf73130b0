"""One training step. Start with step.py."""
