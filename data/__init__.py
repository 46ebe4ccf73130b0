"""From users' files to batches. Nothing here imports torch, so a loader worker starts quickly and stays small."""
