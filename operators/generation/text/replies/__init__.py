"""Reads a reply as it is written, and says which grammar holds at each point."""
