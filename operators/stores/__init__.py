"""Session stores, which persist chat histories."""
