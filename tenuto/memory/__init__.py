"""Fitting a run into a memory budget."""
