"""One task for each kind of data set: it plans the bundle, and defines its networks' training."""
