"""`mrcnn.train`: its run folder and its recipe, and the Trainer with its compiled step and optimizers."""
