"""All that knows MindSpore."""
