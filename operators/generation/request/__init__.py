"""A generation request, from validation to its reply."""
