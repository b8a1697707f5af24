"""From a name to a model on its devices."""
