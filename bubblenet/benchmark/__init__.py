"""`bubblenet compare`: run searchers on problems at equal cost, over several seeds."""
