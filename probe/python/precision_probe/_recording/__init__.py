"""What recording needs in any framework: options, the session, its steps and its hooks."""
