"""The process that archives records and keeps results current. `process.run` is all of it."""
