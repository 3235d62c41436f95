"""`tputrain label`: asks a person about the images that would teach a model most."""
