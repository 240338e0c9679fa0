"""Whether the model does its job: generate replies, score them, compare with the base model, and report.

`scores`, `subject` and `report` import no torch.
"""
