"""`octavo bench`: checks Octavo and its peers, then times them side by side."""
