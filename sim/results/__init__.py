"""What the commands return. Each `to_dict` is the JSON document that `--json` prints."""
