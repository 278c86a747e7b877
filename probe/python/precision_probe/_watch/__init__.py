"""Makes the notes from which the core keeps its ledger and judges texts. Nothing here waits for a device."""
