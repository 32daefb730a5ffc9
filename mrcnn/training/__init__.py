"""`mrcnn.train`: its recipe, its RunFolder, and the Trainer with its loop, compiled step and optimizers."""
