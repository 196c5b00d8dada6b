"""What DeepSeek-V4 and V4.1 share: all but a few signatures."""
