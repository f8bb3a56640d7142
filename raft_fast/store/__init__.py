"""All that is kept on disk: the writer, the journal, fingerprints, run folders and migrations."""
