"""Opens a checkpoint by its name, reads its settings, and puts its weights on the devices."""
