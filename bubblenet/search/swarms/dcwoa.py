"""Dynamic chaotic whale optimization algorithm (DCWOA).

Source: "Hybrid Attention-Enhanced Xception and Dynamic Chaotic Whale Optimization for Brain Tumor
Diagnosis", section 3.4, Algorithm 3.
"""

from bubblenet.search.swarms.cwoa import CWOA, apply_logistic_map, apply_sine_map

MAX_STALLED_ITERATIONS = 5


class DCWOA(CWOA):
    """Dynamic chaotic whale optimization algorithm.

    Switches CWOA between the logistic map and the sine map whenever the search stalls.
    """

    def _on_iteration_end(self) -> None:
        if self.stalled_iterations >= MAX_STALLED_ITERATIONS:
            is_logistic = self.chaotic_map is apply_logistic_map
            self.chaotic_map = apply_sine_map if is_logistic else apply_logistic_map
            self.stalled_iterations = 0
