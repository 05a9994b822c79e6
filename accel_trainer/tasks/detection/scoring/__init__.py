"""mAP, the threshold and the mistakes, and the files and pictures that show them."""
