"""Users' texts, files and chats, as token ids."""
