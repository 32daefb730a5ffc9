"""What `mrcnn detect` reads and writes: images, folders, video and datasets in; pictures, COCO JSON and CSV out."""
