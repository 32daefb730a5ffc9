"""`mrcnn.detect`: from a source of images to a folder of tables and pictures."""
