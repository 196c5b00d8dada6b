"""What is particular to one back end."""
