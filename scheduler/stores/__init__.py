"""Where chat histories are kept."""
