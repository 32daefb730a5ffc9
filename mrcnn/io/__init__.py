"""Reading and writing files: images, TIFF stacks, video, archives, text, tables and output folders."""
