"""Images in chats: from the parts of a message to tokens and embeddings."""
