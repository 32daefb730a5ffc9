"""Output folders. A command replaces or deletes only the files that it wrote itself and that nobody has changed."""
