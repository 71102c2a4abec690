"""The store of every path that is no URL: a disk, a network file system or a mounted bucket."""
