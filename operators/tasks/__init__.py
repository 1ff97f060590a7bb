"""The tasks besides generation, and the table of all tasks."""
