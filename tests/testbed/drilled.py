"""A model that a drill has to fail."""

from testbed.user_code import Regressor


class Forgetful(Regressor):
    """Warms its output up by a counter that no checkpoint holds."""

    calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * min(1, self.calls / 100)
