"""One reader for each annotation format. Each returns `records.Annotations`."""
