"""Reading and comparing dumps. Nothing here loads a framework."""
