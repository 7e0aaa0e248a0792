"""Recognises operations that a model spells out, whichever front end built it."""
