"""Reading labelled images in whichever format and layout they have. `loading.read_images` is the way in."""
