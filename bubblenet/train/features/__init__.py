"""Classical classifiers on the features of frozen networks."""
