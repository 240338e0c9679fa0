"""One file or folder for each task. Its YAML is in cfgs/method/."""
