"""Chats, and how a template writes them."""
