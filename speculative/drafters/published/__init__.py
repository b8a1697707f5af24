"""The draft heads that others train and publish, as their makers save them."""
