"""Chats: their messages, and the templates that turn those into text."""
