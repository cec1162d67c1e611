"""Ray Tune around a plain timm training loop. It uses bubblenet only to start a private Ray."""
