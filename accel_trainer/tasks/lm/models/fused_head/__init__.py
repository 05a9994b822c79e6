"""The output layer and its loss as one operation, which never holds all the logits."""
