"""Images in prompts: from pixels to embeddings, and their places among the tokens."""
