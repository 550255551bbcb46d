"""Small groups of elements that are conditionally independent, each integrated numerically."""
