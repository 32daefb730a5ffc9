"""What pixel values mean: bit depths, channels, and scaling to the range of 0 to 255."""
