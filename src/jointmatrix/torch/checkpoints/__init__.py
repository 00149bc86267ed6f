"""`load_checkpoint`: the files of a folder, each quantisation scheme, and the model that takes them."""
