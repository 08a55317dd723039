"""The release, kept here because reading it from the package's metadata slows every start."""

VERSION = "0.1.0"
