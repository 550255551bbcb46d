"""Types, errors, argument validation and other code that every package uses."""
