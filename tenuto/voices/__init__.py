"""How a batch becomes waveforms and losses for a text-to-speech model (a "voice")."""
