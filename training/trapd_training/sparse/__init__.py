"""Sparse coding of insects with K-SVD and SAMP, as in the paper that describes the rig."""
