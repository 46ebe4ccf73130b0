"""Preparing a corpus: cutting long recordings, transcribing them, and finding wrong transcripts."""
