"""The life of a run: its folder, its checkpoints, stopping, resuming and tracking.

`lifecycle` is the way in. It works through callbacks, so every Trainer gets the same guarantees.
`folder`, `checkpoints`, `secrets` and `stop` import no torch.
"""
