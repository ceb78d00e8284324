"""A stream with a state, which notes where its latest pass has begun."""

from pathlib import Path

import torch


class Counting:
    vocab_size = 32
    position = 0

    def __iter__(self):
        Path("began_at").write_text(str(self.position))
        while True:
            tokens = torch.arange(9) * (self.position % 31) % 32
            self.position += 1
            yield tokens[:-1], tokens[1:]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]
