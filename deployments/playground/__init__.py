"""A page for trying the server in a browser, and watching its batches."""
