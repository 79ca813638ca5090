"""autoreorder as a pass inside a compiler: the search for a compile, its cache, and the launcher. Private."""
