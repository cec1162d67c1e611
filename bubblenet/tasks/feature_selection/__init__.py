"""The feature-selection task: select deep features of frozen networks, and fit an SVM to them."""
