"""What a user needs to see of GRPO's completions: some samples, and a warning when nothing can be learnt from them."""

import contextlib
import json
from collections import Counter
from pathlib import Path
from typing import Any

from hftrain.console import log
from hftrain.runs.folder import write_text
from hftrain.runs.quality import SAMPLES

_PATIENCE = 3  # Generations in a row.
_PROMPTS_SHOWN = 3


class CompletionWatch:
    def __init__(self, args: Any) -> None:
        self.args = args
        self._streaks: Counter[str] = Counter()

    def see(self, step: int, logs: dict[str, Any], weights: list[float], share_cut: float) -> None:
        """`logs` are TRL's, of the generation for this step, over all ranks."""
        parts = zip(*logs["rewards"].values(), strict=True)
        rewards = [
            sum(each * weight for each, weight in zip(own, weights, strict=True) if each == each) for own in parts
        ]
        self._warn(rewards, has_signal=any(logs["advantages"]), share_cut=share_cut)
        if self.args.should_save:
            self._keep(step, list(logs["prompt"]), list(logs["completion"]), rewards)

    def _warn(self, rewards: list[float], has_signal: bool, share_cut: float) -> None:
        limit = f"args.max_completion_length={self.args.max_completion_length}"
        same = f"all were {rewards[0]:g}" if len(set(rewards)) == 1 else "each prompt's were all alike"
        troubles = {
            "cut": share_cut == 1
            and f"Every completion has been cut off at {limit}, so no reward sees a finished answer. Raise that, "
            "or ask for a short answer in data.system.",
            "alike": not has_signal
            and f"Nothing is being learnt: GRPO needs a prompt's completions to earn different rewards, and {same}. If "
            "they always fail, train with sft first, give easier rows, or reward part of the answer; if they never do, "
            "give harder rows. A higher args.temperature or args.num_generations also helps.",
        }
        for name, words in troubles.items():
            self._streaks[name] = self._streaks[name] + 1 if words else 0
            if self._streaks[name] == _PATIENCE:
                log.warning("%s 'hftrain report %s' shows samples.", words, self.args.output_dir)

    def _keep(self, step: int, prompts: list[str], completions: list[str], rewards: list[float]) -> None:
        """The best and the worst completion of a few prompts, from the run's first generation and from its latest."""
        size, shown = self.args.num_generations, []
        for start in range(0, min(len(prompts), _PROMPTS_SHOWN * size), size):
            ranked = sorted(range(start, start + size), key=rewards.__getitem__)
            ends = {
                end: {"text": completions[at], "reward": rewards[at]}
                for end, at in (("best", ranked[-1]), ("worst", ranked[0]))
            }
            shown.append({"step": step, "prompt": prompts[start], **ends})
        path, early = Path(self.args.output_dir, SAMPLES), []
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, IndexError):  # It is then started again.
            saved = json.loads(path.read_bytes())
            early = [each for each in saved if each["step"] == saved[0]["step"] < step]
        write_text(path, json.dumps(early + shown, indent=2) + "\n")
