"""Scoring and comparing trained models."""
