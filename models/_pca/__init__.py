"""The likelihood and the transform of `Pca`."""
