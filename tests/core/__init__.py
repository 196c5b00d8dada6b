"""The public calls on every back end."""
