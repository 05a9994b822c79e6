"""What the launcher has told this process, and forming the process group."""
