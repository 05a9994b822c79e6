"""Every use of something private or patched in transformers and its kin. tests/hf notices when one moves."""
