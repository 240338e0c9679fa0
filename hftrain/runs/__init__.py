"""The life of a run: its folder, its checkpoints, stopping, resuming and tracking.

A run is everything in one `output_dir`. A *start* is one execution of its command; a run that was stopped has several.
A checkpoint's *manifest* is its complete.json, and the checkpoint is *whole* while its files match that.

`lifecycle` is the way in. It works through callbacks, so every Trainer gets the same guarantees.
`folder`, `checkpoints`, `secrets` and `stop` import no torch.
"""
