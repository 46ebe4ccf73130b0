"""Reading and writing checkpoints, and importing those of other trainers."""
