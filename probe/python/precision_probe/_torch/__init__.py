"""All that knows PyTorch. It is imported when recording starts, so the rest of the package needs no torch."""
