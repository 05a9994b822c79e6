"""From files to records: documents, pairs, chats and preferences."""
