"""The commands of `octavo`."""
