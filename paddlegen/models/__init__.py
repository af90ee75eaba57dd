"""The model classes: one file a family, over what they all share."""
