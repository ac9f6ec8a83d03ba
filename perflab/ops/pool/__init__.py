"""Max and average pooling, so that a forward pass need not return to torch between convolutions."""
