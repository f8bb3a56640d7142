"""The parts of `raft-fast compare`: its settings, rows, jobs and folder."""
