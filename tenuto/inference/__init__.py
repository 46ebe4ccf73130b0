"""Making audio with a trained model."""
