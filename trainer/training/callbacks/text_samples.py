"""`eval.prompts`: the callback that shows what a language model writes as it learns."""

from dataclasses import dataclass

from torch import nn

from trainer.config.schema.training import EvalConfig
from trainer.models import CustomCall
from trainer.training.callbacks.run import Run
from trainer.training.decoding import CachedDecoder, NextLogits, uncached
from trainer.training.generation import Sampling, TextGenerator
from trainer.training.trainer import Trainer


@dataclass
class TextSamples:
    """Continues each prompt whenever an evaluation is due, and prints and records the text."""

    trainer: Trainer
    config: EvalConfig
    generator: TextGenerator
    window: int
    cached: bool

    def on_step(self, run: Run) -> None:
        """Samples with the same seed each time, so that only the weights make a difference."""
        trainer = self.trainer
        if not trainer.due(self.config.every) or trainer.stopping:
            return
        strategy = trainer.state.strategy
        with trainer.outside_training("evaluation"):
            if self.cached:
                # One call for all tokens, since each call walks all of the model's modules.
                with strategy.averaged():
                    strategy.call(CustomCall(None, None, self._write_with_cache))
            else:
                self._write(uncached(run.model, trainer.state.dims.tp))

    def _write_with_cache(self, model: nn.Module, *_: None) -> None:
        self._write(CachedDecoder(model, self.trainer.world.device))

    def _write(self, next_logits: NextLogits) -> None:
        reporter = self.trainer.reporter
        step = self.trainer.progress.step
        sampling = Sampling(self.config.new_tokens)
        for prompt in self.config.prompts:
            text = self.generator.generate(next_logits, self.window, prompt, sampling, self._agree)
            reporter.event("sample", step=step, prompt=prompt, text=text)
            reporter.say(f"step {step}  sample {text!r}")

    def _agree(self, token: int) -> int:
        self.trainer.heartbeat.beat("eval")
        return self.trainer.world.broadcast_object(token)
