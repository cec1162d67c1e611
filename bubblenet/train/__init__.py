"""Networks, augmentation, class balancing and the training loop. Independent of Ray."""
