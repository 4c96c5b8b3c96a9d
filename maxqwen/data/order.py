"""The order in which training meets its problems."""

import numpy as np


class PromptOrder:
    """An endless sequence of indices, shuffled anew for each epoch. Its only state is the caller's position in it."""

    def __init__(self, count: int, seed: int) -> None:
        import grain

        if count < 1:
            raise ValueError(f"an order needs at least one problem, not {count}")
        # Grain takes 32 bits and adds the epoch to them, which would make seed 1 a replay of seed 0's second epoch.
        mixed = int(np.random.SeedSequence(seed % 2**64).generate_state(1)[0])
        self._indices = grain.MapDataset.range(count).shuffle(seed=mixed).repeat()

    def take(self, start: int, n: int) -> list[int]:
        """The `n` indices from position `start` on."""
        return [int(self._indices[position]) for position in range(start, start + n)]
