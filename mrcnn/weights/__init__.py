"""Weight files as NumPy arrays: the .h5 format, pretrained sources, and matching them to a model by name."""
