"""Sources of images, their splits, and augmented batches."""
