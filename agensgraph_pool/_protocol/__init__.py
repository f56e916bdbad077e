"""Talking to the server, as generators that yield whenever they would wait."""
