"""The data pipeline, from users' files to batches.

Nothing here imports torch, so that loader workers start quickly and use little memory.
"""
