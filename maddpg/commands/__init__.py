"""The commands. Each imports the library late, so that `--help` and refusals are quick."""
