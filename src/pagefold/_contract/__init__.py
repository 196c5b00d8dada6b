"""What the core hands to a back end: call records, geometry, formats, limits and settings."""
