"""What a circuit's parts do: patch maps, the logit lens, backups, and roles, each from measurements."""
