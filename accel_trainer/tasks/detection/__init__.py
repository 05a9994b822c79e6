"""Object detection: an anchor-free detector, its data and its COCO metrics."""
