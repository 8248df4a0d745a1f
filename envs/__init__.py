"""Tasks and adapters. Nothing here knows about learning."""
